"""CUDA graphs of a function of named tensors: one launch instead of hundreds.

A graph has fixed shapes and addresses. So there is one for each of a few sizes, and a step's inputs
are copied into buffers that all sizes share.
"""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from foveate.models.kernels.cases.suite import TOLERANCES, relative_error
from foveate.models.kernels.reference import Kernels
from foveate.models.parallel import TPGroup

logger = logging.getLogger(__name__)

_INVALIDATED: list[torch.cuda.CUDAGraph] = []  # failed captures, which must never be freed

Work = Callable[[], object]
Inputs = Mapping[str, Tensor]
# For a size: inputs that have its shapes, and then other inputs, on which its graph is checked.
Examples = Callable[[int], Iterator[Inputs]]


class CudaGraphCapturer:
    """Captures on the current device. The graphs share a memory pool, so they run one at a time."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # Freeing any graph frees its stream's cuBLAS workspace, to which the others still write
        # (pytorch#193402). So all stay, failed ones too, until none can be replayed.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def warm_up(self, work: Work) -> None:
        """Runs the work once, so that kernels are compiled and collectives connected."""
        with self._on_side_stream():  # cuBLAS makes a workspace for each stream
            work()
        self._stream.synchronize()

    def record(self, work: Work) -> Work:
        """Captures the work, and returns the function that replays it."""
        # Not `torch.cuda.graph`, which leaves the thread on the wrong stream if a capture fails.
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        torch.cuda.empty_cache()  # the allocator cannot free its cache during a capture
        with self._on_side_stream(), _gc_disabled():
            # Other threads may still call CUDA: NCCL's watchdog, or another engine.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                self._end(graph)
        return partial(self._replay, graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """A method, so that whoever can replay a graph keeps them all alive."""
        graph.replay()

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, torch's allocator stays in capture mode for this graph.
            _INVALIDATED.append(graph)
            with suppress(AttributeError, RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


class Graphs:
    """The graphs of one function. There are none until `capture`."""

    sizes: list[int]

    def __init__(
        self,
        name: str,
        function: Callable[[Inputs], Tensor | None],
        kernels: Kernels,
        tp_group: TPGroup,
    ) -> None:
        self._name = name
        self._function = function
        self._kernels = kernels
        self._tp_group = tp_group
        self._clear()

    def capture(
        self, capturer: CudaGraphCapturer, sizes: Sequence[int], examples: Examples
    ) -> bool:
        """Returns False if a graph failed on any rank. All ranks give the same ascending sizes."""
        for size in reversed(sizes):  # the smaller ones fit in the memory of the largest
            inputs = examples(size)
            stages: list[Work] = [
                partial(self._warm_up, capturer, size, inputs),
                partial(self._record, capturer, size),
                partial(self._check, size, inputs),
            ]
            if self._tp_group.size > 1:
                stages.pop(0)()  # if it raises, other ranks wait in a collective: the start fails
            # Ranks must agree, since padding changes the size of their collectives.
            if any(self._fails_on_any_rank(size, stage) for stage in stages):
                self._clear()
                return False
        self.sizes = list(sizes)
        return True

    def replay(self, size: int, inputs: Inputs) -> Tensor | None:
        """The result has the rows of that size, and is valid until the next replay.

        An input with too few rows is padded with zeros. One with too few columns, such as a block
        table, keeps the old values there.
        """
        self._fill(size, inputs)
        self._replays[size]()
        return self._outputs.get(size)

    def _clear(self) -> None:
        self.sizes = []
        self._buffers: dict[str, Tensor] = {}
        self._inputs: dict[int, dict[str, Tensor]] = {}  # views of the buffers
        self._outputs: dict[int, Tensor] = {}  # views of one buffer
        self._replays: dict[int, Work] = {}

    def _fill(self, size: int, inputs: Inputs) -> None:
        views = self._inputs[size]
        if inputs.keys() != views.keys():
            raise KeyError(f"a graph takes {sorted(views)}, and not {sorted(inputs)}")
        # torch makes one launch of a list of contiguous tensors of one type.
        copies: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        padding: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for name, value in inputs.items():
            view = views[name]
            if len(value) < len(view):
                padding[view.dtype].append(view[len(value) :])
            part = view if value.shape == view.shape else view[tuple(map(slice, value.shape))]
            if part.is_contiguous() and value.is_contiguous():
                copies[view.dtype].append((part, value))
            else:
                part.copy_(value)
        for pairs in copies.values():
            torch._foreach_copy_([part for part, _ in pairs], [value for _, value in pairs])
        for parts in padding.values():
            torch._foreach_zero_(parts)

    def _run(self, size: int) -> None:
        result = self._function(self._inputs[size])
        if result is None:
            return
        if size not in self._outputs:  # in the warm-up, so outside the graphs' pool
            largest = next(iter(self._outputs.values()), None)
            buffer = result.new_empty(result.shape) if largest is None else largest
            self._outputs[size] = buffer[: len(result)]
        self._outputs[size].copy_(result)

    def _warm_up(self, capturer: CudaGraphCapturer, size: int, examples: Iterator[Inputs]) -> None:
        inputs = next(examples)
        if not self._buffers:
            self._buffers = {name: value.new_empty(value.shape) for name, value in inputs.items()}
        self._inputs[size] = {name: self._buffers[name][: len(inputs[name])] for name in inputs}
        self._fill(size, inputs)
        capturer.warm_up(partial(self._run, size))

    def _record(self, capturer: CudaGraphCapturer, size: int) -> None:
        self._replays[size] = capturer.record(partial(self._run, size))

    def _check(self, size: int, examples: Iterator[Inputs]) -> None:
        """Compares replays with eager runs. Raises only at the end, as all ranks must get there."""
        error = 0.0
        for inputs in examples:
            replayed = self.replay(size, inputs)
            self._fill(size, inputs)
            expected = self._function(self._inputs[size])
            if replayed is not None and expected is not None and not replayed.equal(expected):
                error = max(error, relative_error(replayed.nan_to_num(), expected.nan_to_num()))
        if error > TOLERANCES[self._kernels.dtype]:
            raise ArithmeticError(f"its replay is off by {error:.3g}")

    def _fails_on_any_rank(self, size: int, attempt: Work) -> bool:
        fault = None
        try:
            attempt()
        except Exception as error:
            logger.debug("The graph for %d %s failed", size, self._name, exc_info=error)
            fault = f"{type(error).__name__}: {error}"
        if all(self._tp_group.minimum([fault is None], self._kernels.device)):
            return False
        logger.warning(
            "SELF-CHECK FAILED: the CUDA graph for %d %s (%s). Such steps run without graphs, "
            "which gives the right answers but is slower. Please report this, or silence it with "
            "enforce_eager=True.",
            size,
            self._name,
            fault or "on another rank",
        )
        return True


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Garbage may hold a graph or pinned memory, and freeing either would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
