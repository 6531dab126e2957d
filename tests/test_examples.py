"""The examples, as real processes. Each must print what `chat` answers to the same question."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from foveate import LLM, SamplingParams
from foveate.processors.prompts import ask_about

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed_by(tmp_path):
    def run(example, model):
        command = [sys.executable, EXAMPLES / example, model]
        environment = {**os.environ, "PYTHONUTF8": "1"}
        result = subprocess.run(command, capture_output=True, cwd=tmp_path, env=environment)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()  # text mode would change the \r that random weights write

    return run


def answer(llm, names, question, *, max_tokens=64, skip_special_tokens=True, **options):
    messages = ask_about([EXAMPLES / "images" / name for name in names], question).messages
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, skip_special_tokens=skip_special_tokens
    )
    text = llm.chat(messages, params, use_tqdm=False, **options)[0].outputs[0].text.strip()
    assert text
    return text


def test_smolvlm(printed_by, tiny):
    with LLM(tiny, detail="low") as llm:
        lines = [
            f"{name}: {answer(llm, [name], 'Describe this image.', max_tokens=32)}\n"
            for name in ("house.png", "receipt.webp", "stop_sign.jpg")
        ]
    assert printed_by("smolvlm.py", tiny) == "".join(lines)


@pytest.mark.slow
def test_phi3_vision(printed_by, checkpoint_of):
    folder, names = checkpoint_of("phi35_vision"), ["house.png", "stop_sign.jpg"]
    with LLM(folder) as llm:
        text = answer(llm, names, "Compare them.", mm_processor_kwargs={"num_crops": 2})
    assert printed_by("phi3_vision.py", folder) == f"{text}\n"


@pytest.mark.slow
def test_deepseek_vl2(printed_by, checkpoint_of):
    folder = checkpoint_of("deepseek_vl2_tiny")
    with LLM(folder) as llm:
        text = answer(llm, ["house.png"], "<|ref|>The tree.<|/ref|>", skip_special_tokens=False)
    assert printed_by("deepseek_vl2.py", folder) == f"{text}\n"


@pytest.mark.slow
def test_h2ovl(printed_by, checkpoint_of):
    folder = checkpoint_of("h2ovl_800m")
    with LLM(folder) as llm:
        text = answer(llm, ["receipt.webp"], "What is the total?")
    assert printed_by("h2ovl.py", folder) == f"{text}\n"


@pytest.mark.slow
def test_llava_next(printed_by, checkpoint_of):
    folder = checkpoint_of("llava_next")
    with LLM(folder) as llm:
        low, high = (
            answer(llm, ["stop_sign.jpg"], "What does the sign say?", detail=detail)
            for detail in ("low", "high")
        )
    assert printed_by("llava_next.py", folder) == (
        f"low, 576 image tokens: {low}\nhigh, 1776 image tokens: {high}\n"
    )
