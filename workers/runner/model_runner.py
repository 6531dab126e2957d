"""Runs steps on one device. It keeps the tensors; the scheduler keeps the books."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from foveate.models.families.base import Model
from foveate.models.kernels.reference import Kernels, PagedBatch
from foveate.models.kernels.selection import current_device
from foveate.models.parallel import TPGroup
from foveate.processors.layout import SEPARATOR, Pixels
from foveate.workers.runner.cuda_graphs import CudaRecorder, DecodeGraphs, Recorder
from foveate.workers.runner.step_inputs import locate, place_images, with_carried
from foveate.workers.sampling.batch_sampler import Samples
from foveate.workers.sampling.sampler import sample
from foveate.workers.step import Chunk, EngineStopped, OutOfMemory, SampledToken, Step
from foveate.workers.transfers import Stopwatch, upload, upload_stacked

logger = logging.getLogger(__name__)

# Only the caching allocator's own shortage has a type. The CPU's, cuBLAS's and CUDA's have words.
_SHORTAGES = ("can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory")


class ModelRunner:
    def __init__(
        self, model: Model, kernels: Kernels, tp_group: TPGroup, blocks: int, block_size: int
    ) -> None:
        self._model, self._kernels, self._tp_group = model, kernels, tp_group
        self._device, self._block_size, self.encoder_seconds = kernels.device, block_size, 0.0
        self._caches = model.decoder.allocate_cache(blocks + 1, block_size)  # one for padding
        self.graphs = DecodeGraphs(self._forward, self._device, blocks, block_size)
        self._rows: dict[int, Tensor] = {}  # [rows, hidden], by slot
        if model.separators is not None:
            self._rows[SEPARATOR] = model.separators
        self._launched: deque[tuple[Samples | None, Stopwatch | None]] = deque()
        self._chosen: Tensor  # by the latest launch: the tokens on rank 0, and zeros on the others

    @torch.inference_mode()
    def capture_graphs(
        self, max_seqs: int, max_model_len: int, recorder: Recorder | None = None
    ) -> None:
        """Before the first step, and on every rank."""
        with current_device(self._device):
            unable = torch.full((1,), float(not self._kernels.capturable), device=self._device)
            if self._tp_group.all_reduce(unable).item():
                logger.warning("Decoding runs without CUDA graphs, which need the GPU kernels.")
                return
            self.graphs.capture(recorder or CudaRecorder(), self._tp_group, max_seqs, max_model_len)
        self._release_memory()

    @torch.inference_mode()
    def execute(self, step: Step) -> list[SampledToken]:
        stopwatch = self._run_tower(step)
        with self._guarded():
            logits, draws = self._run_decoder(step.chunks), step.draws
            results = [] if logits is None else sample(logits, draws, self._kernels)
            self.encoder_seconds = stopwatch.seconds() if stopwatch else 0.0
        return results

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        stopwatch, draws, samples = self._run_tower(step), step.draws, None
        with self._guarded():
            carried = None
            if any(chunk.token_ids[-1] < 0 for chunk in step.chunks):
                carried = self._tp_group.all_reduce(self._chosen)
            logits = self._run_decoder(step.chunks, carried)
            if logits is None:
                self._chosen = torch.zeros(len(draws), dtype=torch.int64, device=self._device)
            else:
                samples = Samples(logits, draws, self._kernels, carried)
                self._chosen = samples.tokens
        self._launched.append((samples, stopwatch))

    def collect(self) -> list[SampledToken]:
        samples, stopwatch = self._launched.popleft()
        with self._guarded():
            self.encoder_seconds = stopwatch.seconds() if stopwatch else 0.0
            return samples.wait() if samples else []

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        self._launched.clear()
        del self.graphs, self._model, self._caches, self._rows
        self._release_memory()

    def _release_memory(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def _guarded(self, in_tower: bool = False) -> Iterator[None]:
        """Tells apart a step that was too large, a device that is broken, and any other error."""
        try:
            with current_device(self._device), self._kernels.reusing_memory():
                yield
        except Exception as error:
            if self._device.type == "cuda":
                try:
                    torch.cuda.current_stream(self._device).synchronize()
                except RuntimeError:  # after a fault in a kernel, every call on this GPU fails
                    raise EngineStopped(f"Its GPU failed with {error}") from error
            is_short = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if is_short or any(words in str(error) for words in _SHORTAGES):
                raise OutOfMemory(str(error).partition("\n")[0], in_tower) from error
            raise

    def _run_tower(self, step: Step) -> Stopwatch | None:
        for slot in step.evict:
            self._rows.pop(slot, None)
        if not (step.encode or step.tile_rows):
            return None
        with self._guarded(in_tower=True):
            stopwatch = Stopwatch(self._device)
            self._encode(step.encode)
            if self._tp_group.size > 1:
                self._exchange(step)
            stopwatch.stop()
        return stopwatch

    def _encode(self, tiles: dict[int, Pixels]) -> None:
        """Tiles of one shape and type go through the tower together, whoever's they are."""
        groups: dict[object, list[int]] = {}
        for slot, pixels in tiles.items():
            groups.setdefault((pixels.shape, pixels.dtype), []).append(slot)
        for slots in groups.values():
            stacked = upload_stacked([tiles[slot] for slot in slots], self._device)
            encoded = self._model.encode_tiles(stacked)
            # Copies, so that evicting one tile frees its memory.
            self._rows.update(zip(slots, (rows.clone() for rows in encoded), strict=True))

    def _exchange(self, step: Step) -> None:
        """Each rank adds the rows of its own tiles to zeros, which leaves all with every tile's."""
        counts = list(step.tile_rows.values())
        shape = (sum(counts), self._model.decoder.hidden)
        joined = torch.zeros(shape, dtype=self._kernels.dtype, device=self._device)
        for slot, rows in zip(step.tile_rows, joined.split(counts), strict=True):
            if slot in step.encode:
                rows.copy_(self._rows[slot])
        summed = self._tp_group.all_reduce(joined).split(counts)
        self._rows.update(zip(step.tile_rows, (rows.clone() for rows in summed), strict=True))

    def _run_decoder(self, chunks: list[Chunk], carried: Tensor | None = None) -> Tensor | None:
        """The logits of the draws, if there are any and this rank samples."""
        padded = self.graphs.padded(chunks)
        indices = locate(padded or chunks, self._block_size)
        tiles, image_indices = place_images(chunks, indices["starts"], self._rows)
        inputs = upload(indices | image_indices, self._device)
        if carried is not None:
            inputs["token_ids"] = with_carried(inputs["token_ids"], carried)
        drawn = inputs["drawn"]
        if padded:
            hidden = self.graphs.replay(inputs).index_select(0, drawn)
        else:
            draws_all = len(drawn) == len(inputs["token_ids"])
            hidden = self._forward(inputs, tiles, None if draws_all else drawn)
        return self._model.decoder.logits(hidden) if len(drawn) else None

    def _forward(
        self,
        inputs: Mapping[str, Tensor],
        tiles: Sequence[Tensor] = (),
        wanted: Tensor | None = None,
    ) -> Tensor:
        decoder = self._model.decoder
        x = decoder.embed(inputs["token_ids"])
        if tiles:
            rows = torch.cat(list(tiles)).index_select(0, inputs["image_rows"])
            x.index_copy_(0, inputs["image_tokens"], rows)
        batch = PagedBatch(inputs["slots"], inputs["starts"], inputs["lengths"], inputs["tables"])
        return decoder(x, inputs["positions"], inputs["long_rope"], self._caches, batch, wanted)
