"""File names and ids are escaped and shortened wherever a command prints them."""

import json
import logging
import sys

import pytest

from foveate.cli import main
from foveate.cluster.batch.job import BatchJob
from foveate.cluster.data.inference import failed_output
from foveate.processors.errors import RequestError
from tests.support.jobs import GOOD, stand_in_blocks

NAME = "été 写真\x1b[2J\nforged\x9b\u202e.png"
ESCAPED = r"été 写真\x1b[2J\nforged\x9b\u202e.png"
LONG = "x" * 5_000_000


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `foveate` in this process, and returns all that it prints."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["foveate", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("foveate"), "handlers", [])
        with pytest.raises(SystemExit) as stopped:
            main()
        text = "".join(capsys.readouterr()) + str(stopped.value.code)
        assert len(text) < 10_000
        assert not {"\x1b", "\x9b", "\u202e"} & set(text) and "\nforged" not in text
        return text

    return run


@pytest.fixture
def batch(command, tiny, tmp_path):
    def run(rows, *flags, name="rows.jsonl", output="out"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = ("--model", tiny, "--prompt", "?", *flags)
        return command("batch", tmp_path / name, tmp_path / output, *flags)

    return run


def test_a_repeated_id_in_an_oddly_named_file(batch):
    text = batch([{"id": LONG, "image": "a.png"}] * 2, name=f"{NAME}.jsonl")
    assert f"{ESCAPED}.jsonl, line 2" in text and "--id-column" in text and len(text) < 1000


def test_a_dry_run(batch):
    text = batch([{"image": NAME}, {"image": LONG}], "--dry-run")
    assert f"\n  {ESCAPED}: " in text and "Rows that cannot be read: 2." in text


@pytest.mark.parametrize("rows", [1, 40], ids=["summary", "first rows all failed"])
def test_a_job_whose_rows_fail(batch, monkeypatch, rows):
    output = failed_output(RequestError(f"Cannot read {NAME}{LONG[:20_000]}"))
    monkeypatch.setattr(BatchJob, "_blocks", lambda job: stand_in_blocks(job, lambda *_: output))
    text = batch([{"image": f"{n}.png"} for n in range(rows)], output=NAME)
    assert f" bad parameters, such as: Cannot read {ESCAPED}" in text and "\n  " in text


def test_a_warning(command, batch, tmp_path, monkeypatch):
    output = GOOD | {"generated_text": f"{NAME}{LONG}"}
    monkeypatch.setattr(BatchJob, "_blocks", lambda job: stand_in_blocks(job, lambda *_: output))
    text = batch([{"image": NAME}], name=f"{NAME}.jsonl", output=NAME)
    assert f"\n{ESCAPED}\n  été 写真" in text  # one of the first answers
    (tmp_path / f"{NAME}.jsonl").unlink()
    text = command("report", tmp_path / NAME)
    assert "WARNING" in text and f"{ESCAPED}.jsonl" in text and f"{ESCAPED}/_report.html" in text


def test_ask(command, tmp_path):
    assert ESCAPED in command("ask", tmp_path / NAME, "--prompt", "?")


def test_a_resumed_job_tells_its_own_rows_from_the_folders(batch, monkeypatch):
    output = GOOD | {"generated_text": "Yes", "prompt_tokens": 10, "generated_tokens": 1}
    monkeypatch.setattr(BatchJob, "_blocks", lambda job: stand_in_blocks(job, lambda *_: output))
    rows = [{"image": f"{n}.png"} for n in range(5)]
    assert "Tokens: 30 in prompts, 3 generated." in batch(rows, "--limit", 3)
    text = batch(rows)
    assert "Wrote 2 rows" in text and "It holds 5 in all." in text
    assert "this run: 20 in prompts, 2 generated. In all: 50 in prompts, 5 generated." in text
