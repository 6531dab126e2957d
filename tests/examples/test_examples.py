"""Runs every program in examples/ on a tiny checkpoint, and compares its output with `chat`."""

import contextlib
import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pypdfium2
import pytest
from PIL import Image

from foveate import LLM, SamplingParams
from foveate.processors.prompts import ask_about
from tests.support.checkpoints import internvl, smolvlm2
from tests.support.doctags import SAMPLE_PDF

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["runpy", pytest.param("subprocess", marks=pytest.mark.slow)])
def printed_by(request, tmp_path, monkeypatch):
    """Runs an example as `__main__`. runpy saves a new process's import of torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONUTF8", "1")

    def run(example, model):
        arguments = [str(EXAMPLES / example), str(model)]
        if request.param == "subprocess":
            done = subprocess.run([sys.executable, *arguments], capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            return done.stdout.decode()  # text mode would change the \r that random weights write
        monkeypatch.setattr(sys, "argv", arguments)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(arguments[0], run_name="__main__")
        return printed.getvalue()

    return run


def test_every_example_has_a_test():
    # test_protocol.py runs openai_client.py, since it has a server.
    tests = [Path(__file__), EXAMPLES.parent / "tests/deploy/protocol/test_protocol.py"]
    source = "".join(path.read_text() for path in tests)
    assert not [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in source]


def test_draw_images(tmp_path):
    (tmp_path / "images").mkdir()
    runpy.run_path(shutil.copy(EXAMPLES / "draw_images.py", tmp_path), run_name="__main__")
    for committed in (EXAMPLES / "images").iterdir():
        with (
            Image.open(committed) as expected,
            Image.open(tmp_path / "images" / committed.name) as drawn,
        ):
            assert (drawn.format, drawn.size) == (expected.format, expected.size)


def test_draw_documents(tmp_path):
    (tmp_path / "documents").mkdir()
    runpy.run_path(shutil.copy(EXAMPLES / "draw_documents.py", tmp_path), run_name="__main__")
    expected, drawn = (
        [page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(path)]
        for path in (SAMPLE_PDF, tmp_path / "documents" / SAMPLE_PDF.name)
    )
    assert drawn == expected
    assert "Plums 35 58 696" in drawn[0]


def answer(llm, names, question, *, max_tokens=64, **options):
    messages = ask_about([EXAMPLES / "images" / name for name in names], question).messages
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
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


def test_several_images(printed_by, tiny):
    images = [Image.open(EXAMPLES / "images" / name) for name in ("house.png", "stop_sign.jpg")]
    texts = ["The first:", "The second:", "How do they differ?"]
    content = [texts[0], {"image": images[0]}, texts[1], {"image": images[1]}, texts[2]]
    with LLM(tiny, detail="low") as llm:
        params = SamplingParams(temperature=0, max_tokens=32)
        (output,) = llm.chat([{"role": "user", "content": content}], params)
    assert printed_by("several_images.py", tiny) == f"{output.outputs[0].text.strip()}\n"


def test_ray_data(printed_by, tiny, cpu_node, monkeypatch):
    expected = described(tiny)
    monkeypatch.setenv("RAY_ADDRESS", cpu_node.address)
    with cpu_node.job():
        assert expected in printed_by("ray_data.py", tiny)


def test_extract_columns(printed_by, tiny, tmp_path, cpu_node, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cpu_node.address)
    printed = printed_by("extract_columns.py", tiny)
    rows = pq.read_table(tmp_path / "extracted").to_pylist()
    assert len(rows) == 3
    for row in rows:
        assert str({"id": row["id"], **json.loads(row["generated_text"])}) in printed


def test_phi3_vision(printed_by, checkpoint_of):
    folder, names = checkpoint_of("phi35_vision"), ["house.png", "stop_sign.jpg"]
    with LLM(folder) as llm:
        text = answer(llm, names, "Compare them.", mm_processor_kwargs={"num_crops": 2})
    assert printed_by("phi3_vision.py", folder) == f"{text}\n"


def test_deepseek_vl2(printed_by, checkpoint_of):
    folder = checkpoint_of("deepseek_vl2_tiny")
    with LLM(folder) as llm:
        text = answer(llm, ["house.png"], "<|ref|>The tree.<|/ref|>")
    assert printed_by("deepseek_vl2.py", folder) == f"{text}\n"


def test_h2ovl(printed_by, checkpoint_of):
    folder = checkpoint_of("h2ovl_800m")
    with LLM(folder) as llm:
        text = answer(llm, ["receipt.webp"], "What is the total?")
    assert printed_by("h2ovl.py", folder) == f"{text}\n"


def test_internvl(printed_by, tmp_path):
    folder = internvl.save_tiny_checkpoint(tmp_path / "model")
    with LLM(folder) as llm:
        text = answer(llm, ["receipt.webp"], "What is the total?")
    assert printed_by("internvl.py", folder) == f"{text}\n"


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


def test_gemma3(printed_by, built):
    folder = built("gemma3").folder
    lines = []
    with LLM(folder) as llm:
        for crops in (False, True):
            content = [
                {"type": "image", "image": EXAMPLES / "images/receipt.webp"},
                "What is the total?",
            ]
            options = {"do_pan_and_scan": crops, "pan_and_scan_min_crop_size": 128}
            (output,) = llm.chat(
                [{"role": "user", "content": content}],
                SamplingParams(temperature=0, max_tokens=64),
                mm_processor_kwargs=options,
            )
            lines.append(
                f"{output.num_image_tokens} image tokens: {output.outputs[0].text.strip()}"
            )
    assert lines[0].startswith("9 ") and not lines[1].startswith("9 ")
    assert printed_by("gemma3.py", folder) == "".join(f"{line}\n" for line in lines)


def test_qwen_vl(printed_by, built):
    folder = built("qwen3_vl").folder
    with LLM(folder, mm_processor_kwargs={"max_pixels": 49152}) as llm:
        text = answer(llm, ["receipt.webp"], "Transcribe this receipt.")
    assert printed_by("qwen_vl.py", folder) == f"{text}\n"


def test_video(printed_by, tmp_path):
    printed = printed_by("video.py", smolvlm2.save_tiny_checkpoint(tmp_path / "model"))
    assert "What happens in this video? (0 cached tokens)" in printed
    cached = re.search(r"What colour is the ball\? \((\d+) cached tokens\)", printed)
    assert int(cached[1]) > 4 * len("Frame from 00:00:")
