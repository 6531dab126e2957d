"""CUDA graphs for the steps that only decode: one launch instead of hundreds.

A graph has fixed shapes and addresses. So a step is padded to the next captured size, and its
inputs are copied into buffers that all graphs share. Padding lives in a KV block of its own.
"""

import bisect
import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from foveate.models.kernels.cases import TOLERANCES, relative_error
from foveate.models.parallel import TPGroup
from foveate.workers.runner.step_inputs import locate
from foveate.workers.step import Chunk
from foveate.workers.transfers import upload

logger = logging.getLogger(__name__)

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)
_BY_ROW = ("token_ids", "positions", "long_rope", "slots", "lengths")
_VOIDED: list[torch.cuda.CUDAGraph] = []  # which must never be freed

Work = Callable[[], object]
Forward = Callable[[Mapping[str, Tensor]], Tensor]


class Recorder(Protocol):
    def warm_up(self, work: Work) -> None:
        """Runs it, so that whatever it compiles or connects is there."""

    def record(self, work: Work) -> Work:
        """Returns its replay."""


class CudaRecorder:
    """For the current device. Its graphs share their memory, so they run one at a time."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        with self._aside():  # cuBLAS makes a workspace for each stream
            work()
        self._stream.synchronize()

    def record(self, work: Work) -> Work:
        # Not `torch.cuda.graph`, which leaves the thread on the wrong stream if a capture fails.
        graph = torch.cuda.CUDAGraph()
        with self._aside(), _no_collection():
            # Other threads may go on: NCCL's watchdog, or another engine.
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
            # If CUDA has voided the capture, torch's allocators stay in it and point at the graph.
            _VOIDED.append(graph)
            with suppress(AttributeError, RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)


class DecodeGraphs:
    def __init__(
        self, forward: Forward, device: torch.device, spare_block: int, block_size: int
    ) -> None:
        """Blocks below `spare_block` are the scheduler's. It starts with no graphs."""
        self._forward, self._device, self._block_size = forward, device, block_size
        self._blocks, self._padding = spare_block, Chunk([0], 0, [spare_block])
        self._inputs: dict[str, Tensor] = {}
        self._hidden: Tensor
        self._replays: dict[int, Work] = {}
        self.sizes: list[int] = []

    def capture(
        self, recorder: Recorder, tp_group: TPGroup, max_seqs: int, max_model_len: int
    ) -> None:
        """Call before any step, since the check of each graph writes to the cache."""
        sizes = _SIZES[: bisect.bisect_left(_SIZES, min(max_seqs, self._blocks)) + 1]
        self._inputs = self._send([self._padding] * sizes[-1])
        self._hidden = self._forward(self._inputs)
        width = min(-(-max_model_len // self._block_size), self._blocks)
        self._inputs["tables"] = self._inputs["tables"].new_zeros(sizes[-1], width)
        for size in reversed(sizes):  # the smaller ones fit in the memory of the largest
            self._fill(self._send([self._padding] * size))
            recorder.warm_up(partial(self._run, size))
            # Ranks must agree, since padding changes the size of their collectives.
            if self._failed(tp_group, size, partial(self._record, recorder, size)) or self._failed(
                tp_group, size, partial(self._check, size)
            ):
                self._inputs, self._replays = {}, {}
                return
        self.sizes = list(sizes)

    def padded(self, chunks: list[Chunk]) -> list[Chunk] | None:
        """The chunks at a graph's size, or None if no graph can run them."""
        index = bisect.bisect_left(self.sizes, len(chunks))
        if index == len(self.sizes) or any(len(c.token_ids) > 1 or c.image_rows for c in chunks):
            return None
        return chunks + [self._padding] * (self.sizes[index] - len(chunks))

    def replay(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Takes the inputs of padded chunks. The result lasts until the next replay."""
        size = len(inputs["lengths"])
        self._fill(inputs)
        self._replays[size]()
        return self._hidden[:size]

    def _fill(self, inputs: Mapping[str, Tensor]) -> None:
        """Columns beyond this step's tables keep old blocks, which no sequence's length reaches."""
        size, width = inputs["tables"].shape
        self._inputs["tables"][:size, :width].copy_(inputs["tables"])
        for name in _BY_ROW:
            self._inputs[name][:size].copy_(inputs[name])

    def _run(self, size: int) -> None:
        inputs = {name: self._inputs[name][:size] for name in (*_BY_ROW, "tables")}
        inputs["starts"] = self._inputs["starts"][: size + 1]
        self._hidden[:size].copy_(self._forward(inputs))

    def _send(self, chunks: list[Chunk]) -> dict[str, Tensor]:
        return upload(locate(chunks, self._block_size), self._device)

    def _record(self, recorder: Recorder, size: int) -> None:
        self._replays[size] = recorder.record(partial(self._run, size))

    def _check(self, size: int) -> None:
        """Against eager runs, on other tokens, positions and blocks than it was captured with."""
        live, errors = min(size, self._blocks), []
        for start in range(min(2, self._block_size)):
            chunks = [Chunk([1 + row + start], start, [row]) for row in range(live)]
            inputs = self._send(chunks + [self._padding] * (size - live))
            replayed, eager = self.replay(inputs)[:live], self._forward(inputs)[:live]
            errors.append(relative_error(replayed.nan_to_num(), eager.nan_to_num()))
        if max(errors) > TOLERANCES[self._hidden.dtype]:
            raise ArithmeticError(f"its replay is off by {max(errors):.3g}")

    def _failed(self, tp_group: TPGroup, size: int, attempt: Work) -> bool:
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


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold a graph or pinned memory, and freeing either would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
