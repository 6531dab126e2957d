"""How a job checks and resumes its output folder, without Ray."""

import json
from concurrent.futures import Future
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate import SamplingParams
from foveate.cluster.batch.export import report
from foveate.cluster.batch.job import BatchJob
from foveate.cluster.batch.output import committer
from foveate.cluster.batch.output.writer import sole_writer
from foveate.cluster.batch.planning import anti_join
from foveate.cluster.batch.summary import Summary
from foveate.cluster.data.columns import OUTPUT_SCHEMA, append_columns
from foveate.cluster.storage import Location
from tests.support.clusters import wait_until
from tests.support.jobs import GOOD, ONE_REPLICA, PROMPT, column_by_id, run, spec_of, write_manifest


@pytest.fixture
def manifest(tmp_path):
    rows = [(f"{n:03}", f"{n}.png", f"Q{n}") for n in range(40)]
    return write_manifest(tmp_path / "list.csv", ["id", "image", "question"], rows)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("rows_per_partition", [7, 2**21])
def test_only_missing_rows_are_run(tiny, manifest, out, rows_per_partition, monkeypatch):
    monkeypatch.setattr(anti_join, "ROWS_PER_PARTITION", rows_per_partition)
    assert (
        len(run(spec_of(tiny, manifest, out, limit=36), lambda row_id: row_id < "002").asked) == 36
    )
    assert run(spec_of(tiny, manifest, out, limit=36)).asked == []
    job = run(spec_of(tiny, manifest, out))
    assert job.asked == ["036", "037", "038", "039"]
    assert (job.total.rows, job.total.errors, job.verdict()) == (40, 2, None)
    assert "5.00%" in run(spec_of(tiny, manifest, out, max_error_rate=0.04)).verdict()
    assert run(spec_of(tiny, manifest, out, max_error_rate=0.05)).verdict() is None

    job = run(spec_of(tiny, manifest, out, retry_errors=True, limit=1))
    assert (job.asked, job.total.rows, job.total.errors) == (["000"], 40, 1)
    errors = column_by_id(out, "error")
    assert len(errors) == 40 and [row_id for row_id in errors if errors[row_id]] == ["001"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": "Why?"}, "prompt was"),
        ({"system_prompt": "Be brief."}, "system_prompt was"),
        ({"sampling": {"max_tokens": 9}}, "max_tokens was None and is now 9"),
        ({"options": {"detail": "low"}}, "detail was"),
        ({"options": {"chat_template": "{{ messages }}"}}, "chat_template was"),
        ({"options": {"quantization": "int8"}}, "quantization was"),
        ({"choices": ["a", "b"]}, "choices was"),
        ({"id_columns": ["image"]}, "id_columns was"),
    ],
)
def test_other_settings_are_refused_unless_it_overwrites(tiny, manifest, out, change, message):
    run(spec_of(tiny, manifest, out, limit=3))
    (out / "_notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=f"{message}.*--overwrite"):
        run(spec_of(tiny, manifest, out, **change))
    run(spec_of(tiny, manifest, out, overwrite=True, limit=2, **change), text="No")
    assert list(column_by_id(out, "generated_text").values()) == ["No", "No"]
    assert (out / "_notes.txt").read_text() == "mine"


def test_the_model_folder_may_move_but_not_change(tiny, tiny_copy, manifest, out):
    run(spec_of(tiny, manifest, out, limit=3))
    assert len(run(spec_of(tiny_copy, manifest, out, limit=4)).asked) == 1
    (tiny_copy / "config.json").write_text((tiny / "config.json").read_text() + "\n")
    with pytest.raises(ValueError, match=r"differs in config\.json"):
        run(spec_of(tiny_copy, manifest, out))


def test_a_changed_input_that_makes_old_answers_stale_is_refused(tiny, manifest, out):
    spec = spec_of(tiny, manifest, out, prompt="{question}")
    run(spec)
    before = manifest.read_text()
    for text, message in [
        (before.replace("Q7", "Q8"), "the prompt of '007' has changed"),
        (before.replace("\n0", "\n9"), "none of its ids"),
        (before.replace("\n", ",x\n"), r"columns differ in x \(string\)"),
        (before + "007,other.png,Q\n", r"'007' is repeated in .*list\.csv, line 42"),
    ]:
        manifest.write_text(text)
        with pytest.raises(ValueError, match=message):
            run(spec)


def test_parquet_rows_that_are_known_by_number(tiny, tmp_path, out):
    (data := tmp_path / "data").mkdir()
    table = pa.table(
        {"image": [b"a", b"b"], "tags": [["x"], []], "at": pa.array([1, 2], "timestamp[s]")}
    )
    pq.write_table(table, data / "a.parquet")
    (data / "b.parquet").write_text("cut off")
    assert run(spec_of(tiny, data, out)).total.errors == 1
    pq.write_table(table, data / "b.parquet")
    run(spec_of(tiny, data, out, retry_errors=True))
    assert list(column_by_id(out, "error").values()) == [None] * 4
    pq.write_table(table[1:], data / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet has changed"):
        run(spec_of(tiny, data, out))


def test_a_job_whose_first_rows_all_fail_writes_none(tiny, manifest, out):
    with pytest.raises(ValueError, match=r"first 32 rows all failed.*\n.*32 download failed"):
        run(spec_of(tiny, manifest, out), lambda row: True)
    assert not list(out.glob("*.parquet"))
    # Errors of later rows arrive first, and must not stop the job.
    assert run(spec_of(tiny, manifest, out), lambda row_id: row_id > "000").total.errors == 39
    job = run(spec_of(tiny, manifest, out, overwrite=True, max_error_rate=1), lambda row: True)
    assert (job.total.errors, job.verdict()) == (40, None)
    job = run(spec_of(tiny, manifest, out, overwrite=True, limit=2), lambda row: True)
    assert (job.total.errors, job.verdict()) == (2, "Every row failed.")


def test_a_second_job_is_refused(tiny, manifest, out):
    spec = spec_of(tiny, manifest, out)
    with BatchJob(spec, ONE_REPLICA), pytest.raises(ValueError, match="Another job is writing"):
        run(spec)
    assert len(run(spec).asked) == 40


def test_ray_client_is_refused_also_from_the_environment(tiny, manifest, out, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(ValueError, match="not over ray://"):
        BatchJob(spec_of(tiny, manifest, out), ONE_REPLICA)


def test_a_folder_with_the_shortest_record_of_its_format(tiny, folder, out):
    """The record as the first release wrote it, before jobs could resume."""
    out.mkdir()
    record = {"format_version": 1, "model": str(tiny), "revision": None, "hf_overrides": None}
    record |= {"dtype": "auto", "detail": "auto", "mm_processor_kwargs": None, "prompt": PROMPT}
    record["sampling_params"] = asdict(SamplingParams(temperature=0))
    (out / "_foveate.json").write_text(json.dumps(record))
    rows = append_columns(
        pa.table({"id": [f"{folder}/0.png"]}), pa.Table.from_pylist([GOOD], OUTPUT_SCHEMA)
    )
    pq.write_table(rows, out / "part-000000.parquet")
    assert report.render(Location(str(out)), 5, None).count("<img ") == 1
    assert len(run(spec_of(tiny, folder, out)).asked) == 6
    assert len(column_by_id(out, "error")) == 7

    (out / "part-000001.parquet").write_text("junk")
    with pytest.raises(ValueError, match=r"part-000001\.parquet is damaged.*delete it"):
        run(spec_of(tiny, folder, out))
    (out / "_foveate.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="upgrade"):
        run(spec_of(tiny, folder, out))


def test_parts_come_every_500_rows_and_on_time_without_further_rows(monkeypatch):
    monkeypatch.setattr(committer, "SECONDS_PER_PART", 0.5)
    parts = {}

    def write(number, blocks):
        parts[number] = len(blocks)
        (future := Future()).set_result(Summary())
        return future

    with committer.Committer(write, 7, lambda summary: None) as queue:
        for _ in range(253):
            queue.add(["block"], 4)
        wait_until(lambda: len(parts) == 3)
    assert parts == {7: 125, 8: 125, 9: 3}


def test_a_record_without_its_optional_keys(tiny, manifest, out):
    run(spec_of(tiny, manifest, out, limit=3))
    record = json.loads((out / "_foveate.json").read_text())
    needed = {name: record[name] for name in ("format_version", "model", "prompt")}
    (out / "_foveate.json").write_text(json.dumps(needed))
    assert "Not recorded" in report.render(Location(str(out)), 5, None)
    with pytest.raises(ValueError, match="dtype was 'auto'"):
        run(spec_of(tiny, manifest, out, {"dtype": "float32"}))
    with pytest.raises(ValueError, match="max_tokens was None"):
        run(spec_of(tiny, manifest, out, sampling={"max_tokens": 3}))
    assert len(run(spec_of(tiny, manifest, out)).asked) == 37


def test_a_retry_may_change_max_tokens(tiny, manifest, out):
    def spec(max_tokens, **more):
        return spec_of(tiny, manifest, out, sampling={"max_tokens": max_tokens}, **more)

    run(spec(8), lambda row_id: row_id == "005")
    with pytest.raises(ValueError, match="max_tokens was 8"):
        run(spec(150))
    job = run(spec(150, retry_errors=True))
    assert (job.asked, job.total.errors) == (["005"], 0)
    assert run(spec(8)).asked == run(spec(150)).asked == []
    with pytest.raises(ValueError, match="and is now 9"):
        run(spec(9))


def test_the_report_says_whether_the_job_is_complete(tiny, manifest, out):
    def page():
        return report.render(Location(str(out)), 5, None)

    run(spec_of(tiny, manifest, out, limit=3), lambda row_id: row_id == "001")
    assert "Complete up to --limit 3." in page() and "<dd>1 download failed</dd>" in page()
    run(spec_of(tiny, manifest, out))
    run(spec_of(tiny, manifest, out, limit=3))
    assert "<dd>Complete.</dd>" in page()
    (out / "part-000001.parquet").unlink()
    assert "Incomplete: 37 rows to go." in page()


def test_a_stalled_writer_cannot_write_after_the_next_job_has_begun(out, stall_at):
    out.mkdir()
    folder = Location(str(out))
    with sole_writer(folder) as stalled:
        resume = stall_at(lambda: stalled.write(0, pa.table({"id": ["old"]})))
        with sole_writer(folder) as successor:
            successor.write(0, pa.table({"id": ["new"]}))
            with pytest.raises(OSError, match="another has taken over"):
                resume()
    assert pq.read_table(out)["id"].to_pylist() == ["new"]
