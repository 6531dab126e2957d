"""Output as JSON Lines, as CSV and in OpenAI's batch format."""

import base64
import csv
import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types.chat import ChatCompletion

from foveate.cli.export import export
from foveate.cli.report import report
from tests.support.jobs import PROMPT, run, run_in_process, spec_of, write_manifest
from tests.support.tool_templates import tool


def lines_of(file):
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def test_a_json_lines_output_resumes(tiny, folder):
    out = folder / "out.jsonl"  # inside the input, of which it is no part
    run(spec_of(tiny, folder, out, limit=2), text="Été\n")
    assert [row["generated_text"] for row in lines_of(out)] == ["Été\n"] * 2
    job = run(spec_of(tiny, folder, out))
    assert (len(job.asked), job.plan.source.skipped_files) == (5, 0)
    assert lines_of(out) == pq.read_table(f"{out}.parts").to_pylist()
    assert len(lines_of(out)) == 7
    report(str(out), None, 5)


def test_another_file_is_not_replaced_without_overwrite(tiny, folder, tmp_path):
    (out := tmp_path / "out.csv").write_text("mine")
    with pytest.raises(ValueError, match=r"exists.*--overwrite"):
        spec_of(tiny, folder, out)
    run(spec_of(tiny, folder, out, overwrite=True))
    assert len(out.read_text().splitlines()) == 8


@pytest.mark.parametrize("name", ["old.jsonl", "old.csv"])
def test_a_folder_with_such_a_name_still_resumes(tiny, folder, tmp_path, name):
    run(spec_of(tiny, folder, tmp_path / "out", limit=2))
    old = (tmp_path / "out").rename(tmp_path / name)
    assert len(run(spec_of(tiny, folder, old)).asked) == 5
    assert len(pq.read_table(old)) == 7


def test_a_finished_folder_as_csv_and_json_lines(tiny, tmp_path):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "-2.5", 'a "b",\nc']
    columns = {"image": list("abcde"), "=note": notes, "tags": [["é"]] * 5}
    columns |= {"score": [float("nan")] * 5, "at": [datetime(2020, 1, 2)] * 5}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    run(spec_of(tiny, tmp_path / "a.parquet", tmp_path / "out"), text="=cmd()")
    for name in ("a.csv", "a.jsonl"):
        export(str(tmp_path / "out"), str(tmp_path / name))
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["id"])
    assert [row["'=note"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", "-2.5", notes[4]]
    assert (rows[0]["generated_text"], rows[0]["tags"], rows[0]["error"]) == (
        "'=cmd()",
        '["é"]',
        "",
    )
    row = min(lines_of(tmp_path / "a.jsonl"), key=lambda row: row["id"])
    assert (row["=note"], row["score"]) == ("=1+1", None)
    assert datetime.fromisoformat(row["at"]) == datetime(2020, 1, 2)
    with pytest.raises(ValueError, match=r"end its name in \.jsonl or \.csv"):
        export(str(tmp_path / "out"), str(tmp_path / "a.xlsx"))


def test_openai_batch_requests(tiny, files, texts, tmp_path, caplog):
    url = "data:image/png;base64," + base64.b64encode(files["0.png"]).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": content}]}
    body |= {"max_completion_tokens": 4, "ignore_eos": True}
    light = tool("light", colour={"enum": ["red"]})
    call = {
        "tools": [light],
        "tool_choice": light,
        "max_completion_tokens": 99,
        "ignore_eos": False,
    }
    changes = {
        "plain": {"body": body},
        "two": {"body": body | {"n": 2, "temperature": 1, "logprobs": True, "top_logprobs": 3}},
        "call": {"body": body | call | {"messages": [{"role": "user", "content": "Hello"}]}},
        "typo": {"body": body | {"temprature": 1}},
        "route": {"body": body, "url": "/v1/embeddings"},
    }
    line = {"method": "POST", "url": "/v1/chat/completions"}
    rows = [[json.dumps({"custom_id": name} | line | own)] for name, own in changes.items()]
    requests = write_manifest(tmp_path / "requests.jsonl", rows[0], rows[1:])
    run_in_process(spec_of(tiny, requests, tmp_path / "out.jsonl", prompt=None))
    assert "names the model 'gpt-4o'" in caplog.text
    got = {line["custom_id"]: line for line in lines_of(tmp_path / "out.jsonl")}
    assert [line["response"]["status_code"] for line in got.values()] == [200, 200, 200, 400, 400]
    assert got["plain"].keys() == {"id", "custom_id", "response", "error"}
    plain, two, called = (
        ChatCompletion.model_validate(got[n]["response"]["body"]) for n in ("plain", "two", "call")
    )
    (function,) = (one.function for one in called.choices[0].message.tool_calls)
    assert (function.name, json.loads(function.arguments)) == ("light", {"colour": "red"})
    assert (plain.choices[0].message.content, plain.usage.completion_tokens) == (texts["0.png"], 4)
    assert [len(choice.logprobs.content[3].top_logprobs) for choice in two.choices] == [3, 3]
    assert "temperature" in got["typo"]["error"]["message"] and got["plain"]["error"] is None
    report(str(tmp_path / "out.jsonl"), None, 5)
    assert (tmp_path / "out.jsonl.parts/_report.html").read_text().count("<img ") == 2
