"""How a job checks and resumes its output folder, without Ray."""

import json
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate import SamplingParams
from foveate.cluster.batch import committer, report
from foveate.cluster.batch.job import BatchJob
from foveate.cluster.batch.output import OutputFolder
from foveate.cluster.batch.spool import SpoolReader, unpacked
from foveate.cluster.data.columns import ERROR_CODE_COLUMN, OUTPUT_SCHEMA, append_columns
from foveate.cluster.data.inference import failed_output
from foveate.cluster.data.pools import ScalingConfig
from foveate.cluster.storage import Location
from foveate.processors.errors import ErrorCode, RequestError
from tests.support.clusters import wait_until
from tests.support.jobs import PROMPT, column_by_id, spec_of, write_manifest

ONE = ScalingConfig.parse(1, 0, None)
GOOD = failed_output("") | {"generated_text": "Yes", "finish_reason": "stop", "error": None}


def run(spec, fails=lambda row: False, text="Yes"):
    """Runs a job with a fake pipeline. `asked` on the returned job lists the ids that ran."""
    with BatchJob(spec, ONE) as job:
        job.asked = []

        def tables():
            reader = SpoolReader(job._spool.path)
            for sheet in range(len(job._spool.sizes)):
                for n, row in reversed([*enumerate(unpacked(reader.packed_rows(sheet)))]):
                    job.asked.insert(0, row.id)
                    good = GOOD | {"generated_text": text}
                    error = RequestError(row.error or "No reply", code=ErrorCode.DOWNLOAD_FAILED)
                    answer = failed_output(error) if fails(row) else good
                    answers = job._survey.columns.table([answer])
                    yield n, append_columns(job._spool.kept(sheet).slice(n, 1), answers)

        job._tables = tables
        job.run(lambda rows: None)
    return job


@pytest.fixture
def manifest(tmp_path):
    rows = [(f"{n:03}", f"{n}.png", f"Q{n}") for n in range(40)]
    return write_manifest(tmp_path / "list.csv", ["id", "image", "question"], rows)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_only_missing_rows_are_run(tiny, manifest, out):
    assert len(run(spec_of(tiny, manifest, out, limit=36), lambda row: row.id < "002").asked) == 36
    assert run(spec_of(tiny, manifest, out, limit=36)).asked == []
    job = run(spec_of(tiny, manifest, out))
    assert job.asked == ["036", "037", "038", "039"]
    assert (job.summary.rows, job.summary.errors, job.verdict()) == (40, 2, None)
    assert "5.00%" in run(spec_of(tiny, manifest, out, max_error_rate=0.04)).verdict()
    assert run(spec_of(tiny, manifest, out, max_error_rate=0.05)).verdict() is None

    job = run(spec_of(tiny, manifest, out, retry_errors=True, limit=1))
    assert (job.asked, job.summary.rows, job.summary.errors) == (["000"], 40, 1)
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
    assert run(spec_of(tiny, data, out), lambda row: row.error).summary.errors == 1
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
    assert run(spec_of(tiny, manifest, out), lambda row: row.id > "000").summary.errors == 39
    job = run(spec_of(tiny, manifest, out, overwrite=True, max_error_rate=1), lambda row: True)
    assert (job.summary.errors, job.verdict()) == (40, None)
    job = run(spec_of(tiny, manifest, out, overwrite=True, limit=2), lambda row: True)
    assert (job.summary.errors, job.verdict()) == (2, "Every row failed.")


def test_a_second_job_is_refused(tiny, manifest, out):
    spec = spec_of(tiny, manifest, out)
    with BatchJob(spec, ONE), pytest.raises(ValueError, match="Another job is writing"):
        run(spec)
    assert len(run(spec).asked) == 40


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
    assert report.render(Location(str(out)), 5).count("<img ") == 1
    assert len(run(spec_of(tiny, folder, out)).asked) == 6
    assert len(column_by_id(out, "error")) == 7

    (out / "part-000001.parquet").write_text("junk")
    with pytest.raises(ValueError, match=r"part-000001\.parquet is damaged.*delete it"):
        run(spec_of(tiny, folder, out))
    (out / "_foveate.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="upgrade"):
        run(spec_of(tiny, folder, out))


def test_parts_come_every_500_rows_and_on_time_without_further_rows(out, monkeypatch):
    monkeypatch.setattr(committer, "SECONDS_A_PART", 1)
    out.mkdir()
    with committer.Committer(OutputFolder(Location(str(out))), lambda: None) as parts:
        no_errors = pa.nulls(1003, pa.string())
        parts.add(pa.table({"id": range(1003), "error": no_errors, ERROR_CODE_COLUMN: no_errors}))
        assert len(pq.read_table(out)) >= 1000
        wait_until(lambda: len(pq.read_table(out)) == 1003)
    assert [pq.read_metadata(part).num_rows for part in sorted(out.iterdir())] == [500, 500, 3]
