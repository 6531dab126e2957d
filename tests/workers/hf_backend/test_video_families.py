"""Families whose transformers processor has a video part, which needs torchvision."""

import pytest

from foveate import LLM, ModelError
from foveate.models.files import FileRequest, resolve_files
from tests.support.answers import check_alone, check_together, greedy
from tests.support.checkpoints import internvl, qwen_vl, smolvlm2
from tests.support.checkpoints.idefics3 import Case, few_cases
from tests.support.pictures import picture
from tests.support.remote import edit


@pytest.mark.parametrize(
    ("family", "fewer_tokens"),
    [
        (qwen_vl, {"min_pixels": 64, "max_pixels": 400}),
        (internvl, {"crop_to_patches": False}),
        (smolvlm2, {"do_image_splitting": False}),
    ],
    ids=["qwen2_5_vl", "internvl", "smolvlm2"],
)
def test_the_answers_are_those_of_transformers(family, fewer_tokens, tmp_path):
    folder = family.save_tiny_checkpoint(tmp_path)
    cases = [*few_cases(), Case("What is this?", [picture(90, 50)], fewer_tokens)]
    expected = [*map(family.reference(folder).answer, cases)]
    assert len({tuple(answer.token_ids) for answer in expected}) == len(cases)
    with LLM(folder, model_impl="transformers", dtype="float32") as llm:
        check_alone(llm, expected)
        outputs = check_together(llm, expected)
        assert 0 < outputs[-1].num_image_tokens < outputs[0].num_image_tokens
        chats = llm.chat([case.messages for case in few_cases()], expected[0].params)
        for answer, output in zip(expected, chats, strict=False):
            answer.check(output)
        choice = greedy(9, ignore_eos=False, structured_outputs={"choice": ["cat"]})
        assert llm.generate(expected[0].prompt, choice)[0].outputs[0].text == "cat"


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (qwen_vl, {"size": None, "min_pixels": 64, "max_pixels": 1500}),
        (internvl, {"image_processor_type": "GotOcr2ImageProcessorFast"}),
    ],
    ids=["qwen2_5_vl", "internvl"],
)
def test_a_processor_config_as_transformers_4_wrote_it(family, keys, tmp_path):
    folder = family.save_tiny_checkpoint(tmp_path)
    edit(folder / "preprocessor_config.json", **keys)
    with LLM(folder, model_impl="transformers", dtype="float32") as llm:
        check_alone(llm, [family.reference(folder).answer(few_cases()[0])])


@pytest.mark.slow
def test_the_real_smolvlm2():
    try:
        folder = resolve_files(FileRequest(model=smolvlm2.SMOLVLM2)).folder
    except ModelError as error:
        pytest.skip(f"needs the real weights: {error}")
    case = Case("What is this?", [picture(300, 80)], {"size": {"longest_edge": 1024}})
    expected = smolvlm2.reference(folder).answer(case)
    with LLM(smolvlm2.SMOLVLM2, model_impl="transformers", dtype="float32") as llm:
        (output,) = llm.chat(case.messages, expected.params, mm_processor_kwargs=case.options)
    expected.check(output)
