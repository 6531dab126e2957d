"""CUDA graphs for decode and verify steps: one launch instead of hundreds.

A graph has fixed shapes and addresses. So a step is padded to the next captured size, and its
inputs are copied into buffers that all graphs share. Padding writes to a spare KV block.
"""

import bisect
import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from foveate.models.kernels.cases import TOLERANCES, relative_error
from foveate.models.parallel import TPGroup
from foveate.workers.executor import Chunk
from foveate.workers.runner.step_inputs import token_inputs
from foveate.workers.transfers import upload

logger = logging.getLogger(__name__)

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)
_PER_ROW_INPUTS = ("token_ids", "positions", "long_rope", "slots", "key_ends", "lengths")
_INVALIDATED: list[torch.cuda.CUDAGraph] = []  # failed captures, which must never be freed

Work = Callable[[], object]
Forward = Callable[[Mapping[str, Tensor]], Tensor]


class CudaGraphCapturer:
    """Captures on the current device. The graphs share a memory pool, so they run one at a time."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        """Runs the work once, so that kernels are compiled and collectives connected."""
        with self._on_side_stream():  # cuBLAS makes a workspace for each stream
            work()
        self._stream.synchronize()

    def record(self, work: Work) -> Work:
        """Captures the work, and returns the function that replays it."""
        # Not `torch.cuda.graph`, which leaves the thread on the wrong stream if a capture fails.
        graph = torch.cuda.CUDAGraph()
        with self._on_side_stream(), _gc_disabled():
            # Other threads may still call CUDA: NCCL's watchdog, or another engine.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                self._end(graph)
        return graph.replay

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


class DecodeGraphs:
    def __init__(
        self, forward: Forward, device: torch.device, spare_block: int, block_size: int
    ) -> None:
        """Blocks below `spare_block` are the scheduler's. There are no graphs until `capture`."""
        self._forward = forward
        self._device = device
        self._block_size = block_size
        self._blocks = spare_block
        self._padding = Chunk([0], 0, [spare_block])
        self._inputs: dict[str, Tensor] = {}
        self._replays: dict[int, Work] = {}
        self.sizes: list[int] = []

    def capture(
        self, capturer: CudaGraphCapturer, tp_group: TPGroup, max_rows: int, max_model_len: int
    ) -> None:
        """Call before any step, since the check of each graph writes to the cache."""
        sizes = _SIZES[: bisect.bisect_left(_SIZES, min(max_rows, self._blocks)) + 1]
        self._inputs = self._upload([self._padding] * sizes[-1])
        self._hidden = self._forward(self._inputs)
        width = -(-max_model_len // self._block_size)
        self._inputs["tables"] = self._inputs["tables"].new_zeros(sizes[-1], width)
        for size in reversed(sizes):  # the smaller ones fit in the memory of the largest
            self._fill(self._upload([self._padding] * size))
            capturer.warm_up(partial(self._run, size))
            # Ranks must agree, since padding changes the size of their collectives.
            stages = (partial(self._record, capturer, size), partial(self._check, size))
            if any(self._fails_on_any_rank(tp_group, size, stage) for stage in stages):
                self._inputs = {}
                self._replays = {}
                return
        self.sizes = list(sizes)

    def padded(self, chunks: list[Chunk]) -> list[Chunk] | None:
        """The chunks padded to a graph's size, or None if no graph can run them."""
        if not self.sizes:
            return None
        if any(len(c.token_ids) > 1 or c.image_rows for c in chunks):
            if any(len(c.token_ids) > 1 + c.num_drafts or c.image_rows for c in chunks):
                return None
            chunks = [row for chunk in chunks for row in _one_per_token(chunk)]
        index = bisect.bisect_left(self.sizes, len(chunks))
        if index == len(self.sizes):
            return None
        return chunks + [self._padding] * (self.sizes[index] - len(chunks))

    def replay(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Takes the inputs of padded chunks. The result is valid until the next replay."""
        size = len(inputs["lengths"])
        self._fill(inputs)
        self._replays[size]()
        return self._hidden[:size]

    def _fill(self, inputs: Mapping[str, Tensor]) -> None:
        """Columns beyond this step's tables keep old blocks, which attention never reads."""
        size, width = inputs["tables"].shape
        self._inputs["tables"][:size, :width].copy_(inputs["tables"])
        for name in _PER_ROW_INPUTS:
            self._inputs[name][:size].copy_(inputs[name])

    def _run(self, size: int) -> None:
        inputs = {name: self._inputs[name][:size] for name in (*_PER_ROW_INPUTS, "tables")}
        inputs["starts"] = self._inputs["starts"][: size + 1]
        self._hidden[:size].copy_(self._forward(inputs))

    def _upload(self, chunks: list[Chunk]) -> dict[str, Tensor]:
        return upload(token_inputs(chunks, self._block_size), self._device)

    def _record(self, capturer: CudaGraphCapturer, size: int) -> None:
        self._replays[size] = capturer.record(partial(self._run, size))

    def _check(self, size: int) -> None:
        """Compares a replay with an eager run, on other inputs than those of the capture."""
        live = min(size, self._blocks)
        for start in range(min(2, self._block_size)):
            chunks = [Chunk([1 + row + start], start, [row]) for row in range(live)]
            inputs = self._upload(chunks + [self._padding] * (size - live))
            replayed = self.replay(inputs)[:live].nan_to_num()
            error = relative_error(replayed, self._forward(inputs)[:live].nan_to_num())
            if error > TOLERANCES[self._hidden.dtype]:
                raise ArithmeticError(f"its replay is off by {error:.3g}")

    def _fails_on_any_rank(self, tp_group: TPGroup, size: int, attempt: Work) -> bool:
        fault = None
        try:
            attempt()
        except Exception as error:
            logger.debug("The graph for %d sequences failed", size, exc_info=error)
            fault = f"{type(error).__name__}: {error}"
        faults = torch.full((1,), float(fault is not None), device=self._device)
        if not tp_group.all_reduce(faults).item():
            return False
        logger.warning(
            "SELF-CHECK FAILED: the CUDA graph for %d sequences (%s). Decoding runs without "
            "graphs, which gives the right answers but is slower. Please report this, or silence "
            "it with enforce_eager=True.",
            size,
            fault or "on another rank",
        )
        return True


def _one_per_token(chunk: Chunk) -> list[Chunk]:
    """Lets a decode graph verify drafts: each token is a row, with the same block table.

    A layer caches all rows' keys and values before it attends, so a row sees those before it.
    """
    if not chunk.num_drafts:
        return [chunk]
    return [
        Chunk([token_id], start, chunk.block_table, chunk.long_rope, chunk.position_offset)
        for start, token_id in enumerate(chunk.token_ids, chunk.start)
    ]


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
