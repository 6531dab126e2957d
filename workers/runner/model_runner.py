"""Runs steps on one device. It owns the tensors, and the scheduler assigns blocks and slots."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.families.base import Model
from foveate.models.kernels.reference import Kernels, PagedBatch
from foveate.models.kernels.selection import current_device
from foveate.models.parallel import TPGroup
from foveate.processors.layout import SEPARATOR
from foveate.workers.executor import EngineStopped, Executor, OutOfMemory, Step, StepOutput
from foveate.workers.runner.cuda_graphs import CudaGraphCapturer, DecodeGraphs
from foveate.workers.runner.step_inputs import image_inputs, sampled_tokens, token_inputs
from foveate.workers.sampling.metadata import SamplerOutput
from foveate.workers.sampling.sampler import PendingSamples, sample
from foveate.workers.transfers import Stopwatch, fill_placeholders, upload, upload_joined

logger = logging.getLogger(__name__)

# Only torch's caching allocator raises a typed error. The CPU's, cuBLAS and CUDA give a message.
_OOM_MESSAGES = ("can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory")


class _Launched(NamedTuple):
    samples: PendingSamples | None  # None if no row is sampled, and on ranks other than 0
    tower_timer: Stopwatch | None


class ModelRunner(Executor):
    def __init__(
        self, model: Model, kernels: Kernels, tp_group: TPGroup, blocks: int, block_size: int
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._tp_group = tp_group
        self._device = kernels.device
        self._block_size = block_size
        self._caches = model.decoder.allocate_cache(blocks + 1, block_size)  # one for padding
        self.graphs = DecodeGraphs(self._forward, self._device, blocks, block_size)
        self._item_rows: dict[int, Tensor] = {}  # [rows, row width], by encoder cache slot
        if model.separators is not None:
            self._item_rows[SEPARATOR] = model.separators
        self._launched: deque[_Launched] = deque()
        self._last_token_ids: Tensor  # the latest step's samples on rank 0, and zeros on the others

    @torch.inference_mode()
    def capture_graphs(
        self, max_rows: int, max_model_len: int, capturer: CudaGraphCapturer | None = None
    ) -> None:
        """Call before the first step, on every rank."""
        with current_device(self._device):
            cannot_capture = torch.full(
                (1,), float(not self._kernels.capturable), device=self._device
            )
            if self._tp_group.all_reduce(cannot_capture).item():
                logger.warning("Decoding runs without CUDA graphs, which need the GPU kernels.")
                return
            self.graphs.capture(
                capturer or CudaGraphCapturer(), self._tp_group, max_rows, max_model_len
            )
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        tower_timer = self._run_tower(step)
        samples = None
        with self._translate_errors():
            previous_token_ids = None
            if any(chunk.token_ids[-1] < 0 for chunk in step.chunks):
                previous_token_ids = self._tp_group.all_reduce(self._last_token_ids)
            logits = self._run_decoder(step, previous_token_ids)
            if logits is None:
                rows = len(step.sampled_chunks)
                self._last_token_ids = torch.zeros(rows, dtype=torch.int64, device=self._device)
            else:
                samples = sample(logits, step.sampling, self._kernels, previous_token_ids)
                self._last_token_ids = samples.token_ids
        self._launched.append(_Launched(samples, tower_timer))

    def collect(self) -> StepOutput:
        samples, tower_timer = self._launched.popleft()
        with self._translate_errors():
            return StepOutput(
                samples.wait() if samples else SamplerOutput(),
                tower_timer.seconds() if tower_timer else 0.0,
            )

    def close(self) -> None:
        self._launched.clear()
        del self.graphs, self._model, self._caches, self._item_rows
        torch.cuda.empty_cache()  # does nothing if CUDA was never used

    @contextmanager
    def _translate_errors(self, in_tower: bool = False) -> Iterator[None]:
        """Raises `OutOfMemory` for a step that is too large, `EngineStopped` for a broken GPU."""
        try:
            with current_device(self._device), self._kernels.reusing_memory():
                yield
        except Exception as error:
            if self._device.type == "cuda":
                try:
                    torch.cuda.current_stream(self._device).synchronize()
                except RuntimeError:  # after a fault in a kernel, every call on this GPU fails
                    raise EngineStopped(f"Its GPU failed with {error}") from error
            is_oom = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if is_oom or any(text in str(error) for text in _OOM_MESSAGES):
                raise OutOfMemory(str(error).partition("\n")[0], in_tower) from error
            raise

    def _run_tower(self, step: Step) -> Stopwatch | None:
        for slot in step.evict:
            self._item_rows.pop(slot, None)
        if not (step.encode or step.item_rows):
            return None
        with self._translate_errors(in_tower=True):
            stopwatch = Stopwatch(self._device)
            self._encode(step)
            if self._tp_group.size > 1:
                self._share_items(step)
            stopwatch.stop()
        return stopwatch

    def _encode(self, step: Step) -> None:
        """All of a step's items go through the tower as one packed batch, across requests."""
        if not step.encode:
            return
        # Keeps the dtype: 8-bit pixels are a quarter of the traffic of normalised ones.
        pixels = upload_joined({str(slot): own for slot, own in step.encode.items()}, self._device)
        counts = [step.item_rows[slot] for slot in step.encode]
        encoded = self._model.encode(list(pixels.values())).split(counts)
        # Copies, so that evicting one item frees its memory.
        self._item_rows.update(zip(step.encode, (rows.clone() for rows in encoded), strict=True))

    def _share_items(self, step: Step) -> None:
        """Gives every rank every item's rows: each adds its own to zeros, in one all-reduce."""
        counts = list(step.item_rows.values())
        shape = (sum(counts), self._model.decoder.config.image_row_width)
        joined = torch.zeros(shape, dtype=self._kernels.dtype, device=self._device)
        for slot, rows in zip(step.item_rows, joined.split(counts), strict=True):
            if slot in step.encode:
                rows.copy_(self._item_rows[slot])
        summed = self._tp_group.all_reduce(joined).split(counts)
        self._item_rows.update(zip(step.item_rows, (rows.clone() for rows in summed), strict=True))

    def _run_decoder(self, step: Step, previous_token_ids: Tensor | None) -> Tensor | None:
        """Returns the logits of the sampled chunks, if there are any and this is rank 0."""
        padded = self.graphs.padded(step.chunks)
        arrays = token_inputs(padded or step.chunks, self._block_size)
        arrays["sampled"] = sampled_tokens(step.chunks, step.sampled_chunks)
        encoded, image_arrays = image_inputs(step.chunks, arrays["starts"], self._item_rows)
        inputs = upload(arrays | image_arrays, self._device)
        inputs["token_ids"] = fill_placeholders(inputs["token_ids"], previous_token_ids)
        sampled = inputs["sampled"]
        if padded:
            hidden = self.graphs.replay(inputs).index_select(0, sampled)
        else:
            samples_all = len(sampled) == len(inputs["token_ids"])
            hidden = self._forward(inputs, encoded, None if samples_all else sampled)
        return self._model.decoder.logits(hidden) if len(sampled) else None

    def _forward(
        self,
        inputs: Mapping[str, Tensor],
        encoded: Sequence[Tensor] = (),
        output_rows: Tensor | None = None,
    ) -> Tensor:
        decoder = self._model.decoder
        x = decoder.embed(inputs["token_ids"])
        deepstack: Sequence[Tensor] = ()
        if encoded:
            rows = torch.cat(list(encoded)).index_select(0, inputs["image_rows"])
            deepstack = decoder.merge_image_rows(x, inputs["image_tokens"], rows)
        batch = PagedBatch(
            *(inputs[name] for name in ("slots", "starts", "lengths", "tables", "key_ends"))
        )
        return decoder(
            x, inputs["positions"], inputs["long_rope"], self._caches, batch, output_rows, deepstack
        )
