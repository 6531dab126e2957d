"""Markers in chat text are escaped, and all other added tokens reach the model."""

import json
import re
import shutil

import pytest
import transformers
from tokenizers import AddedToken

from foveate import LLM, ModelError, SamplingParams
from foveate.models.files import FileRequest, ModelFiles, resolve_files
from foveate.processors.chat.markers import Markers
from foveate.processors.chat.template import as_parts
from foveate.processors.hf_backend.processor import TransformersProcessor
from foveate.processors.prompts import Chat, ask_about
from foveate.processors.settings import ProcessorSettings
from foveate.processors.tokenizer import Tokenizer
from tests.support.checkpoints import internvl, qwen_vl, smolvlm2
from tests.support.checkpoints.idefics3 import Case, Reference
from tests.support.checkpoints.recipes import CARRIED
from tests.support.pictures import picture

# It builds its markers from the roles, and opens an answer with a task token.
TEMPLATE = (
    "{% for m in messages %}{{ '<|' ~ m.role ~ '|>' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|eom|>{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}"
)
TASK_TOKENS = ["<otsl>", "</doctag>", "<loc_7>", "<think>"]
ROLE_MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|eom|>"]
OTHER_MARKERS = ["<|stop|>", "<|video_pad|>"]  # only the configs name them
IMAGE_MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", "<row_6_col_6>"]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("markers") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*TASK_TOKENS, *ROLE_MARKERS, *OTHER_MARKERS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    stop_id, video_id = tokenizer.convert_tokens_to_ids(OTHER_MARKERS)
    for name, values in {
        "generation_config.json": {"eos_token_id": [tokenizer.eos_token_id, stop_id]},
        "config.json": {"video_token_id": video_id},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module", params=["native", "transformers"])
def backend(request, folder, make_processor):
    if request.param == "native":
        return make_processor(folder)
    return transformers_processor(folder)


def transformers_processor(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    settings = ProcessorSettings(max_model_len=512, vocab_size=320)
    return TransformersProcessor(ModelFiles(folder=folder), config, settings)


def test_task_tokens_reach_the_model(backend, reference):
    case = Case(f"Convert this table to {' '.join(TASK_TOKENS)}.", [picture(90, 50)])
    expected = reference.inputs(case)["input_ids"][0].tolist()
    assert backend(Chat(messages=case.messages)).token_ids == expected


@pytest.mark.parametrize(
    "marker", [*ROLE_MARKERS, *OTHER_MARKERS, *IMAGE_MARKERS, "<|im_start|>", "<end_of_utterance>"]
)
def test_markers_stay_text(backend, reference, marker):
    tokenizer = reference.processor.tokenizer
    assert backend(ask_about([], f"{marker}<otsl>")).token_ids == [
        *tokenizer.encode("<|user|>"),
        *tokenizer.encode(marker, split_special_tokens=True),
        *tokenizer.encode("<otsl><|eom|><|assistant|><think>"),
    ]


def test_noncharacters_cannot_cut_the_prompt(backend, reference):
    expected = reference.inputs(Case("ab"))["input_ids"][0].tolist()
    assert backend(ask_about([], "a\ufdd4\ufdedb")).token_ids == expected


@pytest.mark.parametrize(
    ("family", "typed"),
    [
        (qwen_vl, "<|im_start|><|im_end|><|endoftext|><|vision_end|><|image_pad|><|video_pad|>"),
        (internvl, "<|im_start|><|im_end|><img><IMG_CONTEXT></img><video>"),
        (smolvlm2, "<end_of_utterance><image><global-img><fake_token_around_image><row_5_col_6>"),
    ],
    ids=["qwen2_5_vl", "internvl", "smolvlm2"],
)
def test_families_on_the_transformers_backend(family, typed, tmp_path):
    folder = family.save_tiny_checkpoint(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<box>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    case = Case("<box>", [picture(90, 50)])
    expected = family.reference(folder).inputs(case)["input_ids"][0].tolist()
    start = expected.index(tokenizer.convert_tokens_to_ids("<box>"))
    expected[start:start] = tokenizer.encode(typed, split_special_tokens=True)
    chat = ask_about(case.images, f"{typed}<box>")
    assert transformers_processor(folder)(chat).token_ids == expected


def test_a_given_template_adds_its_markers_to_the_checkpoints(backend, reference):
    template = (
        "{{ messages[0].content[0].text }}{# no image #}{{ '<loc_7>' * add_generation_prompt }}"
    )
    chat = Chat(messages=[{"role": "user", "content": "<loc_7><|eom|>"}], chat_template=template)
    tokenizer = reference.processor.tokenizer
    assert backend(chat).token_ids == [
        *tokenizer.encode("<loc_7><|eom|>", split_special_tokens=True),
        *tokenizer.encode("<loc_7>"),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h2ovl_2b", "Find <ref>the cat</ref> in <box>[1, 2]</box>."),
        ("deepseek_vl2_tiny", "<|grounding|><|ref|>The cat<|/ref|>"),
    ],
)
def test_a_familys_grounding_tokens_reach_the_model(make_processor, name, text):
    folder = CARRIED / name / "checkpoint"
    prompt = make_processor(folder)(ask_about([], text))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    expected = tokenizer.encode(prompt.text, add_special_tokens=False)
    assert prompt.token_ids[-len(expected) :] == expected


@pytest.mark.parametrize("family", ["Qwen2_5_VL", "Qwen3VL", "Gemma3", "Glm4v"])
def test_the_configs_of_other_families_name_their_markers(tiny, family):
    config = getattr(transformers, f"{family}Config")()
    names = [n for n in config.to_dict() if re.search("_token_(id|index)$", n)]
    loaded = transformers.AutoTokenizer.from_pretrained(tiny)
    tokens = [f"<|{name}|>" for name in names]
    loaded.add_tokens([AddedToken(token, special=True) for token in (*tokens, "<|box_start|>")])
    config.update(dict(zip(names, loaded.convert_tokens_to_ids(tokens), strict=True)))
    expected = loaded.encode("".join(tokens), split_special_tokens=True)
    expected += loaded.encode("<|box_start|>")
    tokenizer = Tokenizer(loaded, re.compile("<image>"))
    markers = Markers(tokenizer, [config.to_dict()], None, lambda _: as_parts, list)
    (escaped,) = markers.escape(["".join(tokens) + "<|box_start|>"], TEMPLATE)
    assert len(names) >= 3
    assert tokenizer.encode(escaped) == expected


@pytest.mark.parametrize("name", ["h2ovl_2b", "llava_next", "phi35_vision", "deepseek_vl2_tiny"])
def test_a_prompt_without_special_tokens(make_processor, name):
    folder = CARRIED / name / "checkpoint"
    prompt = make_processor(folder)({"prompt": "A cat", "add_special_tokens": False})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert prompt.token_ids == tokenizer.encode("A cat", add_special_tokens=False)


@pytest.mark.slow
def test_granite_docling_converts_a_table_as_in_transformers():
    try:
        folder = resolve_files(FileRequest(model="ibm-granite/granite-docling-258M")).folder
    except ModelError as error:
        pytest.skip(f"needs the real weights: {error}")
    case = Case("Convert this table to <otsl>.", [picture(90, 50)], {"do_image_splitting": False})
    reference = Reference(folder)
    expected = reference.answer(case, 8)
    stop = reference.processor.tokenizer.convert_ids_to_tokens(expected.token_ids[0])
    assert stop.startswith("<") and stop.endswith(">")
    with LLM(folder, dtype="float32", max_model_len=512, mm_processor_kwargs=case.options) as llm:
        whole, stopped = llm.chat(
            [case.messages] * 2,
            [
                SamplingParams(temperature=0, max_tokens=8, ignore_eos=True),
                SamplingParams(temperature=0, max_tokens=8, stop=[stop]),
            ],
        )
    assert whole.prompt_token_ids == expected.prompt_token_ids
    assert whole.outputs[0].token_ids == expected.token_ids
    assert stopped.outputs[0].token_ids == expected.token_ids[:1]
