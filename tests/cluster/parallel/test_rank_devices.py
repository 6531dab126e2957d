"""Which GPUs a rank sees and takes, with Ray's logical GPUs; and collectives without Ray."""

import os
import subprocess
import sys

import pytest
import ray

from foveate.cluster.node import devices
from foveate.cluster.node.client import NodeClient
from foveate.cluster.parallel.placement import Reservation
from foveate.cluster.parallel.worker_group import WorkerGroup
from foveate.workers.config.options import EngineOptions
from tests.support.clusters import Nodes, client_environment

NOSET = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("visible", "assigned", "index"),
    [("3", [3], 0), ("2,3", [3], 1), (None, [3], 3), ("GPU-b,GPU-a", ["GPU-a"], 1), (None, [], 0)],
)
def test_a_worker_finds_its_gpu_among_those_it_sees(monkeypatch, visible, assigned, index):
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: assigned)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.own_gpu() == index


@pytest.mark.slow
@pytest.mark.parametrize("noset", ["0", "1"])
def test_ranks_see_their_group_s_gpus_and_each_takes_its_own(tmp_path_factory, monkeypatch, noset):
    monkeypatch.setenv(NOSET, noset)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    options = EngineOptions(tensor_parallel_size=2)
    with Nodes(tmp_path_factory.mktemp("gpus")) as nodes, client_environment():
        nodes.add(num_cpus=2, num_gpus=3)
        with nodes.job(), NodeClient() as client:
            other = ray.remote(num_gpus=1)(type("Other", (), {})).remote()
            taken = ray.get(other.__ray_call__.remote(lambda _: ray.get_gpu_ids()))
            group = WorkerGroup(client, Reservation(client, options, 0).placements(), {}, options)

            def look(_):
                return os.environ["CUDA_VISIBLE_DEVICES"], ray.get_gpu_ids()

            seen = ray.get([worker.__ray_call__.remote(look) for worker in group._workers])
    for rank, (visible, (own,)) in zip(group.ranks, seen, strict=True):
        assert set(visible.split(",")) == {"0", "1", "2"} - set(map(str, taken))
        assert visible.split(",")[rank.gpu] == str(own)
    assert [rank.gpu for rank in group.ranks] == [0, 1]


def test_joining_needs_no_ray_and_runs_each_kind_of_collective(tmp_path):
    script = """
import sys
from unittest import mock
sys.modules["ray"] = None
import torch
from foveate.cluster.parallel import collectives
from foveate.models.parallel import TPGroup
with mock.patch.object(collectives, "distributed", wraps=torch.distributed) as calls:
    collectives.join(TPGroup(0, 1), "127.0.0.1", sys.argv[1], None, torch.device("cpu"))
print(*(call[0] for call in calls.method_calls))
"""
    command = [sys.executable, "-c", script, str(tmp_path / "store")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split()[-3:] == ["init_process_group", "all_reduce", "gather"], done.stderr
