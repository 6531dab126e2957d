"""What a machine or a cluster will use, and what is wrong with it."""

import contextlib
import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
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
from foveate.workers.memory.devices import choose_device, choose_dtype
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
    """With `options`, also whether each node can resolve their model."""
    with shared_ray.use(address):
        nodes = NodeClient()
        try:
            copies: dict[str, ModelFiles] = {}
            machines: dict[str, _Machine] = {}
            for node in sorted(live_nodes(), key=lambda node: node != nodes.local_node):
                yield from _caught(describe_node(node), "driver", _node(nodes, node, machines))
                if options is not None and node in machines:
                    yield from _caught(
                        describe_node(node), "model", _model(nodes, node, options, copies)
                    )
            if machines:
                yield from _caught("cluster", "gloo", _over_gloo(nodes, list(machines)))
            if sum(machine.gpus for machine in machines.values()) > 1:
                yield from _caught("cluster", "nccl", _over_nccl(nodes))
        finally:
            nodes.release()


def _caught(place: str, topic: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except ModelError as error:
        yield Finding(place, topic, str(error).removeprefix(f"On {place}: "), is_problem=True)


def _this_machine() -> _Machine:
    device = choose_device(EngineOptions())
    dtype, cores, gpus = choose_dtype("auto", device), usable_cores(), torch.cuda.device_count()
    cards = map(torch.cuda.get_device_properties, range(gpus))
    devices = [f"{cores} {platform.machine()} cores, {available_memory() / GIB:.1f} GiB free"]
    devices += [f"{card.name}, {card.total_memory / GIB:.0f} GiB" for card in cards]
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    kernels = f"{select_kernels(device, dtype, cores).name} on {device.type}, in {dtype}"
    return _Machine(versions, "; ".join(devices), gpus, kernels)


def _node(nodes: NodeClient, node: str, machines: dict[str, _Machine]) -> Iterator[Finding]:
    found = partial(Finding, describe_node(node))
    (outcome,) = nodes.outcomes([node], "look at its machine", _this_machine)
    machine = machines[node] = replace(outcome, warnings=[]).unwrap(describe_node(node), set())
    yield found("versions", ", ".join(f"{name} {own}" for name, own in machine.versions.items()))
    first = next(iter(machines.values())).versions
    for name, own in machine.versions.items():
        if own.partition("+")[0] != first[name].partition("+")[0]:  # a head may have a CPU build
            yield found("versions", f"{name} is {own}, but {first[name]} elsewhere.", True)
    yield found("devices", machine.devices)
    stated = next(n["Resources"].get("GPU", 0) for n in ray.nodes() if n["NodeID"] == node)
    if stated > machine.gpus:
        cure = "install a CUDA build of torch and the NVIDIA driver"
        yield found(
            "devices", f"Ray counts {stated:g} GPUs and torch {machine.gpus}: {cure}.", True
        )
    yield found("kernels", machine.kernels)
    for warning in outcome.warnings:
        yield found("kernels", warning, True)


def _resolve_and_check(options: EngineOptions) -> ModelFiles:
    return make_builder(options, resolve_files)[1]


def _model(
    nodes: NodeClient, node: str, options: EngineOptions, copies: dict[str, ModelFiles]
) -> Iterator[Finding]:
    options = replace(options, model=absolute_model_path(options.model))
    (files,) = nodes.run([node], f"resolve {options.model}", _resolve_and_check, options)
    copies[node] = files
    check_same(options.model, node, files, *next(iter(copies.items())))
    back_end = "natively" if files.native else "through transformers"
    commits = "".join(f", {name} at {commit[:12]}" for name, commit in files.commits.items())
    code = "".join(f", with {name}" for name in files.classes.values())
    weights = "its weights are here" if files.has_weights else "its weights are not here"
    lacking = not files.has_weights and is_folder(options.model)
    yield Finding(
        describe_node(node), "model", f"runs {back_end}{commits}{code}; {weights}", lacking
    )


def _over_gloo(nodes: NodeClient, hosts: list[str]) -> Iterator[Finding]:
    places = [
        Placement(node, pinned_to(node)) for node in (hosts * 2 if len(hosts) == 1 else hosts)
    ]
    yield _all_reduce(nodes, "gloo", places, EngineOptions(device="cpu"))


def _over_nccl(nodes: NodeClient) -> Iterator[Finding]:
    free = int(ray.available_resources().get("GPU", 0))
    if free < 2:
        yield Finding("cluster", "nccl", "not tried, since fewer than two GPUs are free")
        return
    options = EngineOptions(device="cuda", tensor_parallel_size=free, placement_timeout=30)
    yield _all_reduce(nodes, "nccl", Reservation(nodes, options, 0).placements(), options)


def _all_reduce(
    nodes: NodeClient, backend: str, places: list[Placement], options: EngineOptions
) -> Finding:
    with contextlib.ExitStack() as stack:
        stack.callback(nodes.kill_workers)
        stack.enter_context(nodes.limited(_ALL_REDUCE_SECONDS))
        seconds = max(WorkerGroup(nodes, places, {}, options).call_all("add", "time_all_reduce"))
    among = f"{len(places)} ranks on {len({place.node for place in places})} node(s)"
    return Finding("cluster", backend, f"an all-reduce among {among} takes {seconds * 1e3:.2f} ms")
