"""The half-finished output folders of earlier releases still open and resume."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.compatibility.releases import (
    HERE,
    ORIGIN,
    RELEASES,
    add_model,
    read_json,
    read_rows,
    set_hub_branch,
    working_offline_in,
)
from tests.compatibility.surface import run_command

JOBS = [
    f"{release}/{name}"
    for release in RELEASES
    for name in read_json(HERE / release / "batch/jobs.json")
]
# Each resume starts a replica, so the others are in the slow tier.
RESUMED_BY_DEFAULT = ["dc6f1cd/csv_killed", "dc6f1cd/json_schema"]


@dataclass
class OldJob:
    folder: Path
    arguments: list[str]
    finished_rows: list[dict]
    missing_rows: list[dict]

    def run(self, *flags, status=0):
        actual, printed = run_command("batch", *self.arguments, *flags)
        assert actual == status, printed
        return printed

    def parts(self):
        return {path.name: path.read_bytes() for path in self.folder.glob("part-*.parquet")}


@pytest.fixture
def job(request, checkpoint, tmp_path):
    """A copy of the job's folder and inputs, in the working directory."""
    release, name = request.param.split("/")
    stored = HERE / release / "batch"
    workspace = tmp_path.resolve()
    shutil.copytree(stored / "inputs", workspace / "inputs")
    folder = shutil.copytree(stored / name, workspace / name)
    move_paths(folder, workspace)
    add_model(workspace, checkpoint)
    # The branch has moved on since the job began. The job must stay at its recorded commit.
    set_hub_branch(workspace, "2" * 40)
    facts = read_json(stored / "jobs.json")[name]
    for row in facts["missing_rows"]:
        row["id"] = row["id"].replace(ORIGIN, str(workspace))
    with working_offline_in(workspace):
        yield OldJob(
            folder, shlex.split(facts["command"]), read_rows(folder), facts["missing_rows"]
        )


def move_paths(folder, workspace):
    """Points the absolute paths in the record and in the ids at the copied inputs."""
    record = folder / "_foveate.json"
    record.write_text(record.read_text().replace(ORIGIN, str(workspace)))
    for part in folder.glob("part-*.parquet"):
        table = pq.read_table(part)
        ids = table["id"].to_pylist()
        moved = [one.replace(ORIGIN, str(workspace)) for one in ids]
        if moved != ids:
            pq.write_table(table.set_column(0, table.field("id"), pa.array(moved)), part)


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_the_finished_rows_are_not_redone(job):
    parts = job.parts()
    # The finished rows are the input's first ones, so this run needs no model.
    job.run("--limit", len(job.finished_rows))
    assert job.parts() == parts


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_a_dry_run_finds_the_missing_rows(job):
    printed = job.run("--dry-run")
    tokens = sum(row["prompt_tokens"] for row in job.missing_rows)
    assert f"Rows to answer: {len(job.missing_rows)}." in printed
    assert f"finished already: {len(job.finished_rows)}." in printed
    assert f"Prompt tokens: {tokens:,} in all" in printed


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_the_report_opens(job):
    assert_report_shows(job.folder, job.finished_rows)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(one, marks=[] if one in RESUMED_BY_DEFAULT else pytest.mark.slow)
        for one in JOBS
    ],
    indirect=True,
)
def test_the_job_resumes(cpu_node, job):
    old_parts = job.parts()
    schema = pq.read_schema(job.folder / min(old_parts))

    job.run("--address", cpu_node.address)

    assert old_parts.items() < job.parts().items()
    assert not list(job.folder.glob(".part-*"))
    for name in job.parts():
        assert pq.read_schema(job.folder / name) == schema
    rows = read_rows(job.folder)
    expected_ids = [row["id"] for row in job.finished_rows + job.missing_rows]
    assert sorted(row["id"] for row in rows) == sorted(expected_ids)
    by_id = {row["id"]: row for row in rows}
    answer_columns = schema.names[schema.names.index("generated_text") :]
    for expected in job.missing_rows:
        row = by_id[expected["id"]]
        assert {name: row[name] for name in expected} == expected
        assert [name for name in answer_columns if row[name] is None] == ["error"]
    assert_report_shows(job.folder, rows)
    # The record that this run wrote is accepted too.
    parts = job.parts()
    job.run()
    assert job.parts() == parts


def assert_report_shows(folder, rows):
    status, printed = run_command("report", folder)
    assert status == 0, printed
    page = (folder / "_report.html").read_text(encoding="utf-8")
    for row in rows:
        assert f">{row['id']}<" in page
    assert page.count("data:image/") >= sum(row["error"] is None for row in rows)


@pytest.mark.parametrize(
    ("job", "flags", "cause"),
    [
        ("dc6f1cd/folder", ["--prompt", "Why?"], "prompt"),
        ("dc6f1cd/folder", ["--max-tokens", 4], "max_tokens"),
        ("dc6f1cd/folder", ["--detail", "low"], "detail"),
        ("dc6f1cd/folder", ["--quantization", "int8"], "quantization"),
        ("dc6f1cd/choices", ["--choices", "yes,no,maybe"], "choices"),
        ("dc6f1cd/json_schema", ["--json-schema", '{"type": "string"}'], "json_schema"),
        ("dc6f1cd/all_settings", ["--system-prompt", "Be long."], "system_prompt"),
    ],
    indirect=["job"],
)
def test_a_changed_flag_is_refused(job, flags, cause):
    assert_refused(job, flags, cause)


@pytest.mark.parametrize(
    ("job", "file", "old", "new", "cause"),
    [
        ("dc6f1cd/folder", "model/config.json", "{", "{ ", "config.json"),
        ("dc6f1cd/csv_killed", "inputs/questions.csv", "anything", "something", "007"),
        ("dc6f1cd/csv_killed", "inputs/questions.csv", ",error", ",remark", "remark"),
    ],
    indirect=["job"],
)
def test_a_changed_file_is_refused(job, file, old, new, cause):
    path = Path(file)
    path.write_text(path.read_text().replace(old, new, 1))
    assert_refused(job, [], cause)


@pytest.mark.parametrize("job", ["dc6f1cd/parquet_bytes"], indirect=True)
def test_a_changed_file_with_numbered_rows_is_refused(job):
    file = "inputs/bytes.parquet"
    pq.write_table(pq.read_table(file).slice(1), file)
    assert_refused(job, [], "bytes.parquet")


def assert_refused(job, flags, cause):
    def contents():
        return job.parts(), (job.folder / "_foveate.json").read_bytes()

    before = contents()
    # With the limit, a run that is wrongly accepted ends without starting a model.
    printed = job.run(*flags, "--limit", len(job.finished_rows), status=1)
    assert re.search(f"holds the answers of another job.*{re.escape(cause)}", printed), printed
    assert contents() == before
