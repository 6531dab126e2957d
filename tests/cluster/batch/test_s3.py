"""Batch input and output on a real S3 server."""

import io
import json
import tarfile
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate.cluster.batch.export.report import render
from foveate.cluster.batch.output import lease as leases
from foveate.cluster.batch.output.lease import exclusive
from foveate.cluster.batch.output.writer import sole_writer
from foveate.cluster.data.fetching import fetch
from foveate.cluster.storage import Location
from foveate.processors.errors import RequestError
from tests.support.clusters import wait_until
from tests.support.jobs import Job, column_by_id, read_input, run, spec_of
from tests.support.stores import BUCKET, upload

ROOT = f"s3://{BUCKET}"


@pytest.fixture(scope="module")
def bucket(s3, files):
    for name, content in files.items():
        upload(s3, f"in/a b/{name}", content)
    upload(s3, "in/junk.jpg", b"junk")
    upload(s3, "in/list.csv", b"id,image\n007,a b/0.png\n008,../in/a b/1.png\n")
    return s3


@pytest.fixture
def short_lease(monkeypatch):
    for name, seconds in {"TERM": 3, "RENEWAL": 0.3, "MARGIN": 1}.items():
        monkeypatch.setattr(leases, f"_{name}_SECONDS", seconds)


def test_globs_manifests_parquet_and_shards(bucket, files):
    assert [row.id for row in read_input(f"{ROOT}/in/*/[12].png")[0]] == [
        f"{ROOT}/in/a b/{n}.png" for n in (1, 2)
    ]
    rows, _ = read_input(f"{ROOT}/in/list.csv")
    assert [fetch(row.images[0], 10**6).content for row in rows] == [files["0.png"], files["1.png"]]
    with pytest.raises(RequestError, match=r"Cannot fetch s3://photos/absent\.png"):
        fetch(f"{ROOT}/absent.png", 10)

    pq.write_table(
        pa.table({"image": [*files.values()]}), f"{BUCKET}/t/a.parquet", filesystem=bucket
    )
    for name, content in files.items():
        with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as archive:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        upload(bucket, f"shards/{name}.tar", shard.getvalue())
    for folder in ("t", "shards"):
        rows, _ = read_input(f"{ROOT}/{folder}")
        assert [row.images[0].content for row in rows] == [*files.values()]


def test_a_live_lease_excludes_other_jobs_and_a_stale_lease_expires(s3, short_lease):
    folder = Location.parse(f"{ROOT}/leased")
    with exclusive(folder) as check:
        with pytest.raises(ValueError, match="Another job is writing"), exclusive(folder):
            pass
        check()
    stalled = leases._Lease(folder)
    with stalled._lock:  # which stops its renewals
        began = time.monotonic()
        successor = leases._Lease(folder)
        assert time.monotonic() - began > 2
    with pytest.raises(OSError, match="another has taken over"):
        stalled.check()
    successor.check()
    for lease in (stalled, successor):
        lease.close()
    assert (folder / "_foveate.leases").children() == []


def test_a_stalled_writer_cannot_write_after_the_next_job_has_begun(s3, stall_at, tmp_path):
    folder = Location.parse(f"{ROOT}/{tmp_path.name}")
    with sole_writer(folder) as stalled:
        resume = stall_at(lambda: stalled.write(0, pa.table({"id": ["old"]})))
        with sole_writer(folder) as successor:
            successor.write(0, pa.table({"id": ["new"]}))
            with pytest.raises(OSError, match="another has taken over"):
                resume()
    assert pq.read_table(folder.path, filesystem=s3)["id"].to_pylist() == ["new"]


def test_json_lines_in_a_bucket(bucket, tiny):
    for written in (2, 0):
        job = run(spec_of(tiny, f"{ROOT}/in/list.csv", f"{ROOT}/lines/out.jsonl"))
        lines = Location.parse(f"{ROOT}/lines/out.jsonl").read(10**6).splitlines()
        assert sorted(json.loads(line)["id"] for line in lines) == ["007", "008"]
        assert job.written.rows == written


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cluster", "embedded"])
def test_a_job_from_and_to_s3_with_preprocessors(bucket, flags, texts, where, request):
    if where == "cluster":
        flags += ["--address", request.getfixturevalue("cpu_node").address]
    arguments = [f"{ROOT}/in", f"{ROOT}/{where}", *flags]
    output = Job(*arguments, "--preprocessors", 1).finish()
    assert "Wrote 8 rows" in output and "1 damaged or not an image" in output
    expected = {f"{ROOT}/in/a b/{name}": text for name, text in texts.items()}
    expected[f"{ROOT}/in/junk.jpg"] = None
    assert column_by_id(f"{BUCKET}/{where}", "generated_text", bucket) == expected
    assert "Wrote 0 rows" in Job(*arguments).finish()
    assert render(Location.parse(f"{ROOT}/{where}"), 10, None).count("<img ") == 7


@pytest.mark.slow
def test_the_lease_of_a_killed_job_expires_and_errors_are_retried(bucket, flags, texts, files):
    rows = "".join(f"{n},../in/a b/{n % 7}.png\n" for n in range(3000)) + "late,late.png\n"
    upload(bucket, "long/list.csv", f"id,image\n{rows}".encode())
    arguments = [f"{ROOT}/long/list.csv", f"{ROOT}/killed", *flags]
    with Job(*arguments) as job:
        wait_until(lambda: Location.parse(f"{ROOT}/killed/part-000000.parquet").info().is_file, 200)
        assert "Another job is writing" in Job(*arguments).finish(1)
        assert job.poll() is None
    assert "1 download failed" in Job(*arguments).finish()
    upload(bucket, "long/late.png", files["0.png"])
    assert "Wrote 1 rows" in Job(*arguments, "--retry-errors").finish()
    expected = {str(n): texts[f"{n % 7}.png"] for n in range(3000)} | {"late": texts["0.png"]}
    assert column_by_id(f"{BUCKET}/killed", "generated_text", bucket) == expected
