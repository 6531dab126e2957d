"""Hard inputs: mixed sizes, changing image counts, thin images and long rope."""

import pytest
import torch
import transformers

from foveate import LLM, SamplingParams
from foveate.processors.prompts import ask_about
from tests.support.answers import assert_same_answer, check_alone, greedy
from tests.support.checkpoints.recipes import CARRIED, draw_weights, load_cases, read
from tests.support.pictures import picture

PARAMS = greedy(8, logprobs=2)


def ask(llm, *image_lists):
    conversations = [ask_about(images, "What is this?").messages for images in image_lists]
    return llm.chat(conversations, PARAMS, use_tqdm=False)


def ask_fresh(folder, images):
    with LLM(folder, dtype="float32") as llm:
        return ask(llm, images)[0]


def test_phi_answers_mixed_sizes_in_one_batch(checkpoint_of):
    folder = checkpoint_of("phi3_vision")
    requests = [[picture(side, side, side)] for side in (256, 384, 512, 1024)]
    with LLM(folder, dtype="float32", max_num_batched_tokens=4096) as llm:
        outputs = ask(llm, *requests)
    for images, output in zip(requests, outputs, strict=True):
        assert output.num_image_tokens == 2509
        assert_same_answer(output, ask_fresh(folder, images))


@pytest.mark.parametrize(
    ("name", "counts"), [("deepseek_vl2_tiny", (2, 6, 1)), ("h2ovl_2b", (1, 2, 1))]
)
def test_the_same_images_in_requests_of_other_counts(checkpoint_of, name, counts):
    images = [picture(500 + 60 * n, 700 - 50 * n, n) for n in range(6)]
    with LLM(checkpoint_of(name), dtype="float32") as llm:
        for count in counts:
            (output,) = ask(llm, images[:count])
            assert_same_answer(output, ask_fresh(checkpoint_of(name), images[:count]))


@pytest.mark.parametrize(
    "name", ["phi3_vision", "deepseek_vl2_tiny", "h2ovl_2b", "llava_next", "idefics3"]
)
def test_any_geometry_is_answered(checkpoint_of, tiny, name):
    sizes = [(1, 1), (500, 1), (1, 500), (10000, 8), (8, 10000), (20000, 1), (1, 20000)]
    with LLM(tiny if name == "idefics3" else checkpoint_of(name)) as llm:
        outputs = ask(llm, *([picture(*size)] for size in sizes))
    for size, output in zip(sizes, outputs, strict=True):
        assert (output.error, len(output.outputs[0].token_ids)) == (None, 8), size
        assert output.num_image_tokens


def test_phi_encodes_no_blank_crop(checkpoint_of):
    with LLM(checkpoint_of("phi3_vision")) as llm:  # 16 crops, of which 7 by 2 are used
        prompt = llm._engine.processor(ask_about([picture(1400, 400)], "What?"))
    assert len(prompt.items) == 7 * 2 + 1


@pytest.mark.parametrize("token", ["<|end|>", "<|endoftext|>", "</s>"])
def test_phi_stops_at_each_of_its_end_tokens(checkpoint_of, token):
    with LLM(checkpoint_of("phi3_vision")) as llm:
        number = llm.get_tokenizer().convert_tokens_to_ids(token)
        params = SamplingParams(temperature=0, max_tokens=5, logit_bias={number: 100})
        answer = llm.generate("Hello", params, use_tqdm=False)[0].outputs[0]
    assert (answer.token_ids, answer.finish_reason, answer.text) == ([number], "stop", "")


def phi_text_model(recipe):
    """transformers' Phi-3, on the recipe's decoder."""
    stored = read(recipe / "checkpoint/config.json")
    keys = ("_size", "_heads", "_layers", "_embeddings", "_eps", "_theta")
    config = transformers.Phi3Config(
        **{key: value for key, value in stored.items() if key.endswith(keys)},
        rope_scaling=stored["rope_scaling"] | {"type": "longrope"},
        pad_token_id=None,
    )
    model = transformers.Phi3ForCausalLM(config).eval()
    model.load_state_dict({n: w for n, w in draw_weights(recipe).items() if "vision" not in n})
    return model


def test_an_answer_that_crosses_the_original_length_is_recomputed(checkpoint_of):
    prompt = torch.randint(3, 600, (1020,), generator=torch.Generator().manual_seed(0)).tolist()
    folder, model = checkpoint_of("phi35_vision"), phi_text_model(CARRIED / "phi35_vision")
    short = load_cases(CARRIED / "phi35_vision")[0]

    def run(llm, token_ids, tokens):
        prompts = [{"prompt_token_ids": token_ids}, short.prompt]
        output, neighbour = llm.generate(prompts, [greedy(tokens, logprobs=0), short.params])
        short.check(neighbour)  # which keeps the short table, in the same steps
        answer = output.outputs[0]
        return answer.token_ids, [next(iter(step.values())).logprob for step in answer.logprobs]

    with LLM(folder, dtype="float32") as llm:
        token_ids, logprobs = run(llm, prompt, 12)
        again = run(llm, prompt, 12)  # the prompt is now cached under both tables
    with LLM(folder, dtype="float32") as llm:
        resubmitted = run(llm, prompt + token_ids[:7], 5)
    assert again == (token_ids, pytest.approx(logprobs, abs=1e-4))
    assert resubmitted == (token_ids[7:], pytest.approx(logprobs[7:], abs=1e-4))
    for step in range(12):  # with no cache, transformers picks the table by the whole length
        with torch.no_grad():
            logits = model(torch.tensor([prompt + token_ids[:step]]), use_cache=False).logits
        best = logits[0, -1].log_softmax(-1).max(-1)
        assert token_ids[step] == best.indices.item()
        assert logprobs[step] == pytest.approx(best.values.item(), abs=2e-3)


def test_deepseek_takes_vllms_override(checkpoint_of):
    recipe = CARRIED / "deepseek_vl2_small"
    assert "architectures" not in read(recipe / "checkpoint/config.json")
    overrides = {"architectures": ["DeepseekVLV2ForCausalLM"]}
    with LLM(checkpoint_of(recipe), dtype="float32", hf_overrides=overrides) as llm:
        check_alone(llm, load_cases(recipe)[:2])
