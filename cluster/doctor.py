"""The checks of `foveate doctor`: each node's versions, devices and model, and the collectives."""

import platform
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

import ray
import torch

from foveate.cluster.embedded import shared_ray
from foveate.cluster.node.client import NodeClient
from foveate.cluster.node.resolution import absolute_model_path, check_same
from foveate.cluster.parallel.placement import Placement, Reservation
from foveate.cluster.parallel.worker_group import WorkerGroup
from foveate.cluster.ray_utils import describe_node, live_nodes, pinned_to
from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles, is_folder, resolve_files
from foveate.models.kernels.selection import select_kernels
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.devices import choose_device, default_dtype
from foveate.workers.memory.machine import available_memory, usable_cores
from foveate.workers.startup import make_builder

_PACKAGES = ("foveate", "ray", "torch", "transformers", "pillow")
_ALL_REDUCE_SECONDS = 120


class Finding(NamedTuple):
    place: str
    topic: str
    text: str
    is_problem: bool = False


@dataclass(frozen=True, slots=True)
class _Machine:
    versions: dict[str, str]
    devices: str
    gpus: int
    kernels: str


def examine(options: EngineOptions | None, address: str | None) -> Iterator[Finding]:
    """Checks every node. With `options`, also checks that each node can resolve the model."""
    files_by_node: dict[str, ModelFiles] = {}
    machines: dict[str, _Machine] = {}
    with shared_ray.use(address), NodeClient() as nodes:
        for node in sorted(live_nodes(), key=lambda node: node != nodes.local_node):
            place = describe_node(node)
            yield from _catch_errors(place, "driver", _check_node(nodes, node, place, machines))
            if options is not None and node in machines:
                findings = _check_model(nodes, node, place, options, files_by_node)
                yield from _catch_errors(place, "model", findings)
        if machines:
            yield from _catch_errors("cluster", "gloo", _check_gloo(list(machines)))
        if sum(machine.gpus for machine in machines.values()) > 1:
            yield from _catch_errors("cluster", "nccl", _check_nccl())


def _catch_errors(place: str, topic: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except ModelError as error:
        yield Finding(place, topic, str(error), is_problem=True)


def _inspect_machine() -> _Machine:
    device = choose_device(EngineOptions())
    dtype = default_dtype(device)
    cores = usable_cores()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    devices = [f"{cores} {platform.machine()} cores, {available_memory() / GIB:.1f} GiB free"]
    devices += [f"{gpu.name}, {gpu.total_memory / GIB:.0f} GiB" for gpu in gpus]
    return _Machine(
        versions={"python": platform.python_version()}
        | {name: version(name) for name in _PACKAGES},
        devices="; ".join(devices),
        gpus=len(gpus),
        kernels=f"{select_kernels(device, dtype, cores).name} on {device.type}, in {dtype}",
    )


def _check_node(
    nodes: NodeClient, node: str, place: str, machines: dict[str, _Machine]
) -> Iterator[Finding]:
    """Also adds the node to `machines`."""
    (result,) = nodes.try_run([node], "look at its machine", _inspect_machine)
    # The warnings become findings, so they are not logged.
    machine: _Machine = result.unwrap(place, set(result.warnings), locate_error=False)
    machines[node] = machine
    yield Finding(place, "versions", ", ".join(map(" ".join, machine.versions.items())))
    expected = next(iter(machines.values())).versions
    for name, found in machine.versions.items():
        # Ignores suffixes such as +cpu, since the head node may have a CPU build.
        if found.partition("+")[0] != expected[name].partition("+")[0]:
            text = f"{name} is {found}, but {expected[name]} elsewhere."
            yield Finding(place, "versions", text, is_problem=True)
    yield Finding(place, "devices", machine.devices)
    if (ray_gpus := live_nodes().get(node, {}).get("GPU", 0)) > machine.gpus:
        text = (
            f"Ray counts {ray_gpus:g} GPUs and torch {machine.gpus}: install a CUDA build of torch "
            "and the NVIDIA driver."
        )
        yield Finding(place, "devices", text, is_problem=True)
    yield Finding(place, "kernels", machine.kernels)
    for warning in result.warnings:
        yield Finding(place, "kernels", warning, is_problem=True)


def _resolve_and_check(options: EngineOptions) -> ModelFiles:
    return make_builder(options, resolve_files).files


def _check_model(
    nodes: NodeClient,
    node: str,
    place: str,
    options: EngineOptions,
    files_by_node: dict[str, ModelFiles],
) -> Iterator[Finding]:
    """Also adds the node to `files_by_node`."""
    options = replace(options, model=absolute_model_path(options.model))
    (result,) = nodes.try_run([node], f"resolve {options.model}", _resolve_and_check, options)
    files: ModelFiles = result.unwrap(place, nodes.logged_warnings, locate_error=False)
    files_by_node[node] = files
    check_same(options.model, node, files, *next(iter(files_by_node.items())))
    backend = "natively" if files.native else "through transformers"
    if files.transformers_tower:
        backend = "with transformers' tower and Foveate's decoder"
    commits = "".join(f", {name} at {commit[:12]}" for name, commit in files.commits.items())
    code = "".join(f", with {name}" for name in files.classes.values())
    weights = "its weights are here" if files.has_weights else "its weights are not here"
    yield Finding(
        place,
        "model",
        f"runs {backend}{commits}{code}; {weights}",
        is_problem=not files.has_weights and is_folder(options.model),
    )


def _check_gloo(node_ids: list[str]) -> Iterator[Finding]:
    rank_nodes = node_ids * 2 if len(node_ids) == 1 else node_ids
    placements = [Placement(node, pinned_to(node)) for node in rank_nodes]
    with NodeClient() as nodes:
        yield _time_all_reduce(nodes, "gloo", placements, EngineOptions(device="cpu"))


def _check_nccl() -> Iterator[Finding]:
    if (free := int(ray.available_resources().get("GPU", 0))) < 2:
        yield Finding("cluster", "nccl", "not tried, since fewer than two GPUs are free")
    else:
        options = EngineOptions(device="cuda", tensor_parallel_size=free, placement_timeout=30)
        with NodeClient() as nodes:
            yield _time_all_reduce(
                nodes, "nccl", Reservation(nodes, options, 0).placements(), options
            )


def _time_all_reduce(
    nodes: NodeClient, backend: str, placements: list[Placement], options: EngineOptions
) -> Finding:
    """The ranks run until `nodes` is released."""
    nodes.deadline = time.monotonic() + _ALL_REDUCE_SECONDS
    seconds = max(WorkerGroup(nodes, placements, {}, options).call_all("add", "time_all_reduce"))
    num_nodes = len({placement.node for placement in placements})
    ranks = f"{len(placements)} ranks on {num_nodes} node(s)"
    return Finding("cluster", backend, f"an all-reduce among {ranks} takes {seconds * 1e3:.2f} ms")
