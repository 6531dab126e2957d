"""`foveate plan`"""

import json
import math
import shlex

import pytest
from typer.testing import CliRunner

from foveate import LLM
from foveate.cli import app
from tests.support.answers import greedy
from tests.support.checkpoints.recipes import CARRIED, SHARED, load_cases, needs_shared, read
from tests.support.pictures import picture

PHI3 = SHARED / "phi3_vision/published"


def run(model, flags=""):
    arguments = ["plan", str(model), *shlex.split(flags)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def figures(model, flags=""):
    done = run(model, f"{flags} --json")
    found = json.loads(done.stdout)
    assert done.exit_code == (not found["fits"])
    return found


@needs_shared
def test_phi3_vision_is_refused_on_8_gib_and_int8_is_suggested():
    found = figures(PHI3, "--device-memory 8GiB")
    assert (found["fits"], found["max_model_len"], found["dtype"]) == (False, 0, "bfloat16")
    assert found["weight_bytes"] > 8.2e9 and found["kv_bytes_per_token"] == 32 * 2 * 3072 * 2
    assert found["suggestions"][0]["options"] == {"quantization": "int8"}
    text = run(PHI3, "--device-memory 8GiB").stdout
    assert "does not fit" in text and "--quantization int8, for a context of" in text


@needs_shared
def test_phi3_vision_fits_8_gib_in_int8_with_a_full_size_image():
    found = figures(PHI3, "--device-memory 8GiB --quantization int8 --image 1344x1344")
    assert found["fits"] and found["max_model_len"] >= 3000
    # The publisher's count for 4 x 4 crops: (16 + 1) * 144 + 1 + (4 + 1) * 12
    assert (found["image"]["tokens"], found["image"]["tiles"]) == (2509, 17)
    assert found["image"]["fits"] and not found["image"]["detail_reduced"]
    shapes = read(PHI3 / "tensors.json")["tensors"]
    matrices = [s for n, s in shapes.items() if n.startswith(("model.layers", "lm_head")) and s[1:]]
    saved = sum(math.prod(shape) - 4 * shape[0] for shape in matrices)
    assert figures(PHI3, "--device-memory 8GiB")["weight_bytes"] - found["weight_bytes"] == saved


@needs_shared
def test_phi3_vision_has_its_whole_context_on_80_gib():
    found = figures(PHI3, "--device-memory 80GiB")
    assert (found["fits"], found["max_model_len"]) == (True, 131072)
    assert "context of 131,072 tokens" in run(PHI3, "--device-memory 80GiB").stdout
    halved = figures(PHI3, "--device-memory 80GiB --tensor-parallel-size 2")
    assert 2 * halved["kv_bytes_per_token"] == found["kv_bytes_per_token"]
    assert 0.5 < halved["weight_bytes"] / found["weight_bytes"] < 0.55  # the tower is on each


@needs_shared
@pytest.mark.parametrize(
    ("folder", "tokens"),
    [
        ("phi35_vision/published", 757),
        ("deepseek_vl2_tiny/published", 1023),
        ("llava_next/published/mistral-7b", 2928),
    ],
)
def test_an_image_is_counted_without_a_tokenizer(folder, tokens):
    assert not (SHARED / folder / "tokenizer.json").exists()
    found = figures(SHARED / folder, "--image 672x672 --device-memory 80GiB")
    assert found["image"]["tokens"] == tokens


def test_the_planned_image_tokens_match_the_engine(checkpoint_of):
    folder = checkpoint_of("phi3_vision")
    text = next(c for c in load_cases(CARRIED / "phi3_vision") if "image_1" in c.prompt["prompt"])
    prompt = {"prompt": text.prompt["prompt"], "multi_modal_data": {"image": picture(900, 500)}}
    counts = set()
    for options in ({}, {"detail": "low"}, {"max_model_len": 1100}):
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
        image = figures(folder, f"--image 900x500 {flags}")["image"]
        with LLM(folder, **options) as llm:
            (output,) = llm.generate(prompt, greedy(None, stop_token_ids=[0], logit_bias={0: 100}))
        assert image["tokens"] == output.num_image_tokens
        assert image["detail_reduced"] == output.detail_reduced
        counts.add(image["tokens"])
    assert len(counts) == 3
    assert "does not fit" in run(folder, "--image 900x500 --max-model-len 99").stdout


def test_sizes_and_devices(tiny):
    budgets = {"1GiB": 2**30, "1.5 gb": 15 * 10**8, "2048Mi": 2**31}
    for text, size in budgets.items():
        assert figures(tiny, f"--device-memory '{text}'")["budget_bytes"] == int(0.92 * size)
    container = figures(tiny, "--device-memory 2GiB --device cpu")
    assert (container["device"], container["dtype"]) == ("cpu", "float32")
    longer = figures(tiny, "--max-model-len 513")
    assert (longer["fits"], longer["max_model_len"]) == (False, 512)
    assert "longer than this model's context" in longer["problem"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device-memory 8", "such as 8GiB"),
        ("--device-memory 0GiB", "such as 8GiB"),
        ("--image 0x10", "such as 1008x1344"),
        ("--image 99999x99999", "max-image-pixels"),
        ("--image 9x9 --model-impl transformers", "leave out --image"),
        ("--image 9x9 --mm-processor-kwargs '{\"crops\": 1}'", "no 'crops'"),
        ("--hf-overrides '{\"scale_facter\": 2}'", "Did you mean 'scale_factor'"),
        ("-q gguf", "quantization must be int8"),
        ("-tp 64", "attention heads"),
    ],
)
def test_a_bad_flag_is_explained(tiny, flags, message):
    with pytest.raises(ValueError, match=message):
        run(tiny, flags)
