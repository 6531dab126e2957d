"""Random kills and stalls of a job on several nodes, on disk and in a bucket."""

import contextlib
import os
import random
import signal

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate.cluster.storage import Location
from tests.cluster.batch.test_faults import replicas
from tests.support.clusters import wait_until
from tests.support.hosts import need_namespaces
from tests.support.jobs import Job, column_by_id, write_manifest
from tests.support.stand_in import stand_in_cluster
from tests.support.stores import BUCKET

pytestmark = pytest.mark.slow
ROWS = 14_000


def task_workers(cluster):
    """The cluster's processes that run plain tasks, such as the writers."""
    raylets = (
        node.all_processes["raylet"][0].process
        for node in cluster._nodes.values()
        if node.all_processes
    )
    found = []
    for raylet in raylets:
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(raylet.pid).children()
            found += [
                one for one in children if one.cmdline()[:1] in (["ray::IDLE"], ["ray::_call"])
            ]
    return found


def wait_until_answering(job):
    wait_until(lambda: "Answering" in job.output() or job.poll() is not None, 300)


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_each_id_once_after_random_faults(store, flags, folder, tmp_path, request):
    seed = int(os.environ.get("SOAK_SEED", random.randrange(10**6)))
    print(f"SOAK_SEED={seed}")
    rng = random.Random(seed)
    client = request.getfixturevalue("s3") if store == "s3" else None
    out = Location.parse(f"s3://{BUCKET}/soak" if client else str(tmp_path / "out"))
    manifest = write_manifest(
        tmp_path / "a.csv", ["id", "image"], [(n, "images/0.png") for n in range(ROWS)]
    )

    def parts():
        return sum(entry.base_name.startswith("part-") for entry in out.children())

    def after_a_part(job):
        before = parts()
        wait_until(lambda: parts() > before or job.poll() is not None, 300)
        assert job.poll() is None, job.output()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: False, rng.uniform(0, 2))

    with stand_in_cluster(tmp_path, 75, workers=2) as cluster, cluster.job():
        arguments = [manifest, out.url, *flags, "--address", cluster.address, "--device", "cpu"]
        arguments += ["--replicas", 2, "--batch-size", 16]
        stack = contextlib.ExitStack()
        request.addfinalizer(stack.close)
        job = stack.enter_context(Job(*arguments))
        for fault in rng.sample(["command", "replica", "node", "writer", "stall"], 5):
            after_a_part(job)
            if fault == "replica":
                os.kill(rng.choice(wait_until(replicas))["Pid"], signal.SIGKILL)
            elif fault == "node":
                cluster.kill(rng.choice(wait_until(replicas))["Address"]["NodeID"])
                cluster.add(num_cpus=4)
            elif fault == "writer":
                for process in wait_until(lambda: task_workers(cluster)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            elif fault == "command" or not client:  # on disk, a stalled command keeps its lock
                job.__exit__()
                job = stack.enter_context(Job(*arguments))
            else:
                stalled = job
                stalled.send_signal(signal.SIGSTOP)
                job = stack.enter_context(Job(*arguments))
                wait_until_answering(job)  # a part before that is the stalled job's last write
                after_a_part(job)
                stalled.send_signal(signal.SIGCONT)
                assert stalled.wait(200) == 1, stalled.output()
        job.finish()
    errors = column_by_id(out.path, "error", client)
    assert errors == dict.fromkeys(map(str, range(ROWS)))


def test_no_image_byte_passes_through_the_command(flags, tmp_path):
    need_namespaces("strace")
    mark = b"bytes-of-an-image"
    pq.write_table(
        pa.table({"image": [mark + b"%d" % n for n in range(50)]}),
        tmp_path / "a.pq",
        compression="none",
        write_statistics=False,
    )
    traced = [
        "strace",
        "-f",
        "-s",
        "1000000",
        "-e",
        "trace=%net,read,pread64",
        "-o",
        tmp_path / "trace",
    ]
    with stand_in_cluster(tmp_path, workers=1) as cluster:
        more = ["--address", cluster.address, "--device", "cpu"]
        output = Job(tmp_path / "a.pq", tmp_path / "out", *flags, *more, prefix=traced).finish()
    trace = (tmp_path / "trace").read_bytes()
    assert "Wrote 50 rows" in output and b"a.pq#0" in trace and mark not in trace
