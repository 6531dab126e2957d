"""`foveate batch` on a real cluster, with failing replicas, nodes, disk and driver."""

import contextlib
import errno
import json
import os
import random
import re
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.support.clusters import Nodes, is_running, live_actors, wait_until
from tests.support.hosts import need_namespaces
from tests.support.jobs import Job, column_by_id, write_manifest

REPLICA = "MapWorker(MapBatches(Predict))"


@pytest.fixture
def cluster(tmp_path):
    """A private cluster, since the tests kill nodes. The head has no CPUs, so it runs no model."""
    with Nodes(tmp_path) as nodes:
        nodes.add(num_cpus=0)
        nodes.add(num_cpus=2)
        with nodes.job():
            yield nodes


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 1 MiB, in a namespace that ends with the test."""
    need_namespaces()
    (tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=1m none {tmp_path}/disk && echo && exec sleep infinity"
    with subprocess.Popen(["unshare", "-m", "sh", "-c", mount], stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")
        holder.kill()


@pytest.fixture
def rng():
    seed = random.randrange(10**6)
    print(f"The seed is {seed}.")
    return random.Random(seed)


def urls(web, tmp_path, texts, count):
    """Returns a manifest with a distinct URL in each row, and the expected answers."""
    rows = [(f"{n:05}", f"{web.url}/{n % 7}.png?{n}") for n in range(count)]
    expected = {row_id: texts[f"{n % 7}.png"] for n, (row_id, _) in enumerate(rows)}
    return write_manifest(tmp_path / "list.csv", ["id", "url"], rows), expected


def replicas():
    """Ray takes some seconds to notice that an actor has died with its node or its job."""
    alive = (actor for actor in live_actors(REPLICA) if actor["State"] == "ALIVE")
    return [actor for actor in alive if is_running(actor["Pid"])]


def after(job, web, images):
    """Waits until the job has fetched this many more images."""
    wanted = len(web.hits) + images
    wait_until(lambda: len(web.hits) >= wanted or job.poll() is not None, 400)
    assert job.poll() is None, job.output()


def kill_replica(cluster, rng):
    os.kill(rng.choice(wait_until(replicas))["Pid"], signal.SIGKILL)


def kill_node(cluster, rng):
    cluster.kill(rng.choice(wait_until(replicas))["Address"]["NodeID"])
    cluster.add(num_cpus=2)


def fill(disk):
    with pytest.raises(OSError) as raised:
        (disk / "filler").write_bytes(bytes(2**21))
    assert raised.value.errno == errno.ENOSPC


def test_each_id_once_whatever_fails(cluster, small_disk, web, flags, texts, tmp_path, rng):
    manifest, expected = urls(web, tmp_path, texts, 1100)
    out = small_disk / "out"
    arguments = [manifest, out, *flags, "--address", cluster.address, "--batch-size", 8]
    with Job(*arguments) as job:
        for fault in rng.sample([kill_replica, kill_node], 2):
            after(job, web, rng.randrange(20, 120))
            fault(cluster, rng)
        after(job, web, 20)
        wait_until(lambda: list(out.glob("part-*")))
        fill(small_disk)
        assert "No space left on device" in job.finish(1)
    (small_disk / "filler").unlink()
    assert column_by_id(out, "generated_text").items() < expected.items()

    web.hits.clear()
    with Job(*arguments) as job:
        after(job, web, rng.randrange(1, 300))
    wait_until(lambda: not live_actors(REPLICA))

    finished = column_by_id(out, "generated_text")
    web.hits.clear()
    output = Job(*arguments).finish()
    assert not re.search(r"\.cc:|\(\w+ pid=|WARNING|INFO", output), output  # Ray's own lines
    assert column_by_id(out, "generated_text") == expected
    assert {f"{int(path.partition('?')[2]):05}" for path in web.hits} == expected.keys() - finished


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--preprocessors", 1], ["--replicas", 2]])
def test_many_faults_at_random_moments(cluster, web, flags, texts, tmp_path, rng, more):
    manifest, expected = urls(web, tmp_path, texts, 3000)
    cluster.add(num_cpus=2)
    arguments = [manifest, out := tmp_path / "out", *flags, "--address", cluster.address, *more]
    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        # If pytest is a shell's background job, its children inherit an ignored SIGINT.
        with Job(*arguments, prefix=["env", "--default-signal=INT"]) as job:
            after(job, web, rng.randrange(1, 400))
            rng.choice([kill_replica, kill_node])(cluster, rng)
            after(job, web, rng.randrange(1, 500))
            job.send_signal(ending)
            assert job.wait(60) and "Traceback" not in job.output()
        assert (
            not list(out.glob("part-*"))
            or column_by_id(out, "generated_text").items() < expected.items()
        )
    Job(*arguments).finish()
    assert column_by_id(out, "generated_text") == expected


@pytest.mark.slow
def test_resuming_at_nine_tenths_opens_a_tenth(flags, files, tmp_path):
    need_namespaces("strace")
    (folder := tmp_path / "photos").mkdir()
    for n in range(200):
        (folder / f"{n:03}.png").write_bytes(files["0.png"])
    Job(folder, tmp_path / "out", *flags, "--limit", 180).finish()
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "trace=openat", "-o", tmp_path / "trace"]
    Job(folder, tmp_path / "out", *flags, prefix=traced).finish()
    trace = (tmp_path / "trace").read_text()
    assert [n for n in range(200) if f"photos/{n:03}.png" in trace] == [*range(180, 200)]


@pytest.mark.slow
def test_a_row_that_kills_its_process_fails_alone(cluster, web, flags, texts, tmp_path):
    manifest, expected = urls(web, tmp_path, texts, 24)

    def crash(path):
        if path.endswith("?13"):
            for actor in replicas():
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(actor["Pid"]).kill()

    web.before_each = crash
    output = Job(manifest, tmp_path / "out", *flags, "--address", cluster.address).finish()
    assert "1 model or worker failed" in output
    assert column_by_id(tmp_path / "out", "generated_text") == expected | {"00013": None}


@pytest.mark.slow
def test_replicas_autoscale_while_rows_wait(cluster, web, flags, texts, tmp_path):
    with_gpus = {cluster.add(num_cpus=2, num_gpus=1) for _ in range(2)}
    manifest, expected = urls(web, tmp_path, texts, 400)
    has_grown = threading.Event()
    web.before_each = lambda path: has_grown.wait(3)
    scale = ["--replicas", "1:2", "--max-num-seqs", 2, "--batch-size", 4]
    with Job(manifest, tmp_path / "out", *flags, "--address", cluster.address, *scale) as job:
        wait_until(lambda: {actor["Address"]["NodeID"] for actor in replicas()} == with_gpus, 300)
        has_grown.set()
        job.finish()
    assert column_by_id(tmp_path / "out", "generated_text") == expected


@pytest.mark.slow
def test_preprocessors_avoid_gpu_nodes(cluster, web, flags, texts, tmp_path):
    with_gpu = cluster.add(num_cpus=16, num_gpus=1)
    manifest, expected = urls(web, tmp_path, texts, 40)
    more = ["--address", cluster.address, "--preprocessors", 2]
    with Job(manifest, tmp_path / "out", *flags, *more) as job:
        after(job, web, 1)
        both = live_actors("MapWorker(MapBatches(Preprocess))")
        assert [actor["Address"]["NodeID"] != with_gpu for actor in both] == [True, True]
        job.finish()
    assert column_by_id(tmp_path / "out", "generated_text") == expected


@pytest.mark.slow
def test_replicas_of_two_ranks_give_typed_columns(cluster, folder, tiny, tmp_path):
    properties = {
        "cats": {"type": "integer", "minimum": 0, "maximum": 9},
        "day": {"type": "boolean"},
    }
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    (tmp_path / "schema.json").write_text(json.dumps(schema | {"type": "object"}))
    flags = ["--model", tiny, "--prompt", "Count.", "--json-schema", tmp_path / "schema.json"]
    Job(
        folder, tmp_path / "out", *flags, "--address", cluster.address, "--replicas", 2, "-tp", 2
    ).finish()
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert len(rows) == 7
    for row in rows:
        assert json.loads(row["generated_text"]) == {"cats": row["cats"], "day": row["day"]}


@pytest.mark.slow
def test_a_resumed_job_keeps_its_commit_when_the_branch_moves(
    cluster, hub, folder, tiny, tiny_copy, flags, texts, tmp_path
):
    hub.publish("some/model", tiny)
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    arguments = [folder, tmp_path / "out", *flags, "--model", "some/model"]
    arguments += ["--address", cluster.address]
    Job(*arguments, "--limit", 3, env=os.environ | variables).finish()
    (tiny_copy / "model.safetensors").write_text("another model")
    moved = hub.publish("some/model", tiny_copy)
    refusal = Job(*arguments, "--revision", moved, env=os.environ | variables).finish(1)
    assert "the model's revision was" in refusal
    cluster.empty_caches()
    Job(*arguments, env=os.environ | variables).finish()
    expected = {f"{folder}/{name}": text for name, text in texts.items()}
    assert column_by_id(tmp_path / "out", "generated_text") == expected


@pytest.mark.slow
def test_a_job_whose_first_rows_fail_stops_early(web, flags, tmp_path):
    rows = [(f"{web.url}/absent?{n}",) for n in range(20_000)]
    manifest = write_manifest(tmp_path / "list.csv", ["url"], rows)
    output = Job(manifest, tmp_path / "out", *flags).finish(1)
    assert "first 32 rows all failed" in output and "404" in output and "Traceback" not in output
    assert len(web.hits) < 2000 and not list((tmp_path / "out").glob("part-*"))
