"""The examples, as real processes. Each must print what `chat` answers to the same question."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
from PIL import Image

from foveate import LLM, SamplingParams
from foveate.cluster.embedded import quiet_ray
from foveate.processors.prompts import ask_about
from tests.support.clusters import Nodes

EXAMPLES = Path(__file__).parents[2] / "examples"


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


def described(model):
    with LLM(model, detail="low") as llm:
        lines = [
            f"{name}: {answer(llm, [name], 'Describe this image.', max_tokens=32)}\n"
            for name in ("house.png", "receipt.webp", "stop_sign.jpg")
        ]
    return "".join(lines)


def test_smolvlm(printed_by, tiny):
    assert printed_by("smolvlm.py", tiny) == described(tiny)


@pytest.mark.slow
def test_several_images(printed_by, tiny):
    images = [Image.open(EXAMPLES / "images" / name) for name in ("house.png", "stop_sign.jpg")]
    texts = ["The first:", "The second:", "How do they differ?"]
    content = [texts[0], {"image": images[0]}, texts[1], {"image": images[1]}, texts[2]]
    with LLM(tiny, detail="low") as llm:
        params = SamplingParams(temperature=0, max_tokens=32)
        (output,) = llm.chat([{"role": "user", "content": content}], params)
    assert printed_by("several_images.py", tiny) == f"{output.outputs[0].text.strip()}\n"


@pytest.mark.slow
def test_ray_data(printed_by, tiny, tmp_path):
    with mock.patch.dict(os.environ), quiet_ray(), Nodes(tmp_path) as nodes:
        nodes.add(num_cpus=2)
        os.environ["RAY_ADDRESS"] = nodes.address
        assert described(tiny) in printed_by("ray_data.py", tiny)


@pytest.mark.slow
def test_extract_columns(printed_by, tiny, tmp_path):
    printed = printed_by("extract_columns.py", tiny)
    rows = pq.read_table(tmp_path / "extracted").to_pylist()
    assert len(rows) == 3
    for row in rows:
        assert str({"id": row["id"], **json.loads(row["generated_text"])}) in printed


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
