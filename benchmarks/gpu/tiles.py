"""Sweeps a kernel's tile sizes, and writes the fastest to tuned_tiles.json in the output folder.

Each candidate costs a compilation, so the search changes one field at a time and keeps what helps.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.runner import Context
from benchmarks.gpu.speed import seconds_of
from benchmarks.gpu.tasks import Sweep
from foveate.models.kernels.cases import cache as cache_cases
from foveate.models.kernels.cases.suite import TOLERANCES, CaseInputs, relative_error
from foveate.models.kernels.datatypes import PartialAttention
from foveate.models.kernels.fp8 import takes_fp8_inputs
from foveate.models.kernels.gpu.launch import TUNED_TILES, AnyTile, GpuProperties
from foveate.models.kernels.gpu.ops import CudaKernels
from foveate.models.loading.quantization.modes import scheme_for
from foveate.workers.memory.devices import default_dtype

_LEAST_GAIN = 1.03  # less may be noise
_CONTEXT = 1000
# A tile's keys must divide a split's 128, and `tl.dot` needs 16 of each dimension, or 32 in FP8.
_CHOICES = {
    "keys": (16, 32, 64, 128),
    "columns": (16, 32, 64, 128, 256),
    "depth": (32, 64, 128, 256, 512),
    "rows": (16, 32, 64, 128, 256),
    "warps": (2, 4, 8),
    "stages": (2, 3, 4, 5, 7),
    "waves": (0, 1, 2, 4, 8),
}

Launch = Callable[[CudaKernels], Tensor]


@dataclass(frozen=True)
class _RecordingGpu(GpuProperties):
    defaults: dict[str, Any] = field(default_factory=dict)

    def tile(self, key: str, default: AnyTile) -> AnyTile:
        self.defaults[key] = default
        return default


def tune(context: Context, sweep: Sweep) -> None:
    device = context.device
    gpu = GpuProperties(1, 90) if context.rehearsal else GpuProperties.of(device)
    dtype = torch.float16 if context.rehearsal else default_dtype(device)
    recording = _RecordingGpu(gpu.processors, gpu.capability)
    kernels = CudaKernels(device, dtype, recording)
    for key_part, launches in _launches(sweep, CaseInputs(kernels, dtype), context.rehearsal):
        recording.defaults.clear()
        expected = [launch(kernels) for launch in launches]
        for key, default in recording.defaults.items():
            if key_part in key:
                measure = partial(_measure, kernels, gpu, key, launches, expected, sweep)
                _search(context, key, default, measure)


def _search(
    context: Context, key: str, default: Any, measure: Callable[[Mapping[str, int]], float]
) -> None:
    best: dict[str, int] = {}
    before = fastest = measure(best)
    names = [name for name in _CHOICES if name in default._fields]
    for name in names[:1] if context.rehearsal else names:
        value = getattr(default, name)
        choices = _CHOICES[name]
        for direction in (
            [n for n in choices if n > value],
            [n for n in choices[::-1] if n < value],
        ):
            for choice in direction[:1] if context.rehearsal else direction:
                try:
                    seconds = measure(best | {name: choice})
                except ArithmeticError:
                    raise
                except Exception as error:  # too large for the shared memory, or for the compiler
                    print(f"{key} {name}={choice}: {type(error).__name__}")
                    break
                if seconds * _LEAST_GAIN <= fastest:
                    fastest = seconds
                    best[name] = choice
                    _save(context, key, best)
                elif name != "stages":  # attention gains a buffer only with every second stage
                    break
    changes = ", ".join(f"{name}={value}" for name, value in best.items())
    row = {"Launch": key, "Default, µs": before * 1e6, "Tuned, µs": fastest * 1e6}
    context.report("Tile sizes", row | {"Changes": changes})
    _save(context, key, best)


def _measure(
    kernels: CudaKernels,
    gpu: GpuProperties,
    key: str,
    launches: list[Launch],
    expected: list[Tensor],
    sweep: Sweep,
    changes: Mapping[str, int],
) -> float:
    """The launches' seconds with these changes to their tile. Raises if a result differs."""
    tuned = CudaKernels(kernels.device, kernels.dtype, replace(gpu, tuned={key: changes}))
    in_fp8 = takes_fp8_inputs(scheme_for(sweep.quantization, "decoder"))
    allowed = TOLERANCES[torch.bfloat16 if in_fp8 else kernels.dtype]
    seconds = 0.0
    for launch, wanted in zip(launches, expected, strict=True):
        if (error := relative_error(launch(tuned), wanted)) > allowed:
            raise ArithmeticError(f"with {changes}, {key} is off by {error:.3g}")
        seconds += _seconds(partial(launch, tuned), kernels.device)
    return seconds


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return seconds_of(run, device)
    from triton.testing import do_bench

    # As a graph, since a launch takes the host longer than many of these take the GPU.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return float(do_bench(graph.replay, 5, 25, return_mode="median")) / 1000  # with a cold L2 cache


def _save(context: Context, key: str, changes: Mapping[str, int]) -> None:
    """The file starts as the kernels' own table, so that it can replace that."""
    path = context.results.folder / TUNED_TILES.name
    table = json.loads((path if path.exists() else TUNED_TILES).read_text())
    card = "rehearsal" if context.rehearsal else torch.cuda.get_device_name(context.device)
    tiles = table.get(card, {}) | {key: changes}
    table[card] = {key: changes for key, changes in tiles.items() if changes}
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
    draft.replace(path)


def _launches(sweep: Sweep, make: CaseInputs, tiny: bool) -> Iterator[tuple[str, list[Launch]]]:
    """A part of the key to tune, and the launches that are timed for it."""
    from tests.support.gpu import REAL_SIZES

    sizes = replace(REAL_SIZES[sweep.model], fp8_cache=sweep.quantization == "fp8")
    rows = sweep.rows
    context = _CONTEXT
    if tiny:
        sizes = replace(sizes, hidden=32, heads=1, kv_heads=1, experts=min(sizes.experts, 6))
        rows = min(rows, 3)
        context = 20
    if sweep.kernel == "decode attention":
        batches = [[(1, context)] * count for count in (1, rows)]
    else:
        batches = [[(rows // 2 + 1, rows // 2 + 1)] * 2]

    if sweep.kernel in ("decode attention", "prefill attention"):
        inputs = [cache_cases.paged_inputs(spans, make, sizes) for spans in batches]
        launches = [partial(_call, "paged_attention", (*own, 0.1)) for own in inputs]
        yield f"decode={sweep.kernel == 'decode attention'}", launches
    elif sweep.kernel == "expanded attention":
        queries, cache, batch = cache_cases.paged_inputs(batches[0], make, sizes)
        nope, value = sizes.expanded_sizes
        normal = partial(make.normal, *queries.shape[:2])
        prefix = PartialAttention(normal(value), normal().float())
        parts = (normal(nope), queries[..., sizes.latent_size :], normal(nope + value), prefix)
        yield "expanded", [partial(_call, "expanded_attention", (*parts, cache, batch, 0.1))]
    elif sweep.kernel == "experts":
        copies = rows * sizes.routing.active
        ends = make.to_device(torch.arange(1, sizes.experts + 1) * copies // sizes.experts)
        width = sizes.hidden * 3 // 4
        for outputs, inputs, gated in ((width, sizes.hidden, True), (sizes.hidden, width, False)):
            stack = make.matrix(sizes.experts, outputs, inputs, scheme=None, gated=gated)
            arguments = (make.normal(copies, inputs), stack, None, None, ends)
            yield "matmul", [partial(_call, "linear", arguments)]
    else:
        gated = sweep.kernel == "gated matmul"
        hidden = sizes.hidden
        shapes = [(3 * hidden, hidden)] if gated else [(hidden, hidden), (hidden, 3 * hidden)]
        scheme = scheme_for(sweep.quantization, "decoder")
        matrices = [make.matrix(*shape, scheme=scheme, gated=gated) for shape in shapes]
        activation = sizes.activation if gated else None
        calls = [(make.normal(rows, matrix.inputs), matrix, activation) for matrix in matrices]
        yield "matmul", [partial(_call, "linear", arguments) for arguments in calls]


def _call(method: str, arguments: tuple[Any, ...], kernels: CudaKernels) -> Tensor:
    return getattr(kernels, method)(*arguments)
