"""Runs steps on one device. It keeps the tensors; the scheduler keeps the books."""

import itertools
import time

import numpy as np
import torch
from torch import Tensor

from foveate.models.family import Model
from foveate.models.kernels.twins import Kernels, PagedBatch
from foveate.models.parallel import Ranks
from foveate.processors.tiles import SEPARATOR, Pixels
from foveate.workers.sampler import sample
from foveate.workers.step import Chunk, Sampled, Step


class ModelRunner:
    def __init__(
        self, model: Model, kernels: Kernels, ranks: Ranks, blocks: int, block_size: int
    ) -> None:
        self._model, self._kernels, self._ranks = model, kernels, ranks
        self._block_size, self.encoder_seconds = block_size, 0.0
        self._caches = model.decoder.allocate_cache(blocks, block_size)
        self._rows: dict[int, Tensor] = {}  # [rows, hidden], by slot
        if model.separators is not None:
            self._rows[SEPARATOR] = model.separators

    @torch.inference_mode()
    def execute(self, step: Step) -> list[Sampled]:
        for slot in step.evict:
            self._rows.pop(slot, None)
        self.encoder_seconds = self._run_tower(step) if step.encode or step.tile_rows else 0.0
        chunks, decoder = step.chunks, self._model.decoder
        starts = [0, *itertools.accumulate(len(chunk.token_ids) for chunk in chunks)]
        positions, batch = self._locate(chunks, starts)
        long_rope = self._tensor(np.repeat([chunk.long_rope for chunk in chunks], np.diff(starts)))
        hidden = decoder(self._embed(chunks, starts), positions, long_rope, self._caches, batch)
        draws = {
            end - 1: chunk.draw for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.draw
        }
        if not draws:
            return []
        logits = decoder.logits(hidden.index_select(0, self._tensor(list(draws))))
        return [] if logits is None else sample(logits, list(draws.values()), self._kernels)

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        del self._model, self._caches, self._rows
        if self._kernels.device.type == "cuda":
            torch.cuda.empty_cache()

    def _run_tower(self, step: Step) -> float:
        """Returns the seconds that it took."""
        began = time.perf_counter()
        self._encode(step.encode)
        if self._ranks.size > 1:
            self._exchange(step)
        if self._kernels.device.type == "cuda":
            torch.cuda.synchronize(self._kernels.device)
        return time.perf_counter() - began

    def _encode(self, tiles: dict[int, Pixels]) -> None:
        """Tiles of one shape and type go through the tower together."""
        groups: dict[object, list[int]] = {}
        for slot, pixels in tiles.items():
            groups.setdefault((pixels.shape, pixels.dtype), []).append(slot)
        for slots in groups.values():
            stacked = torch.from_numpy(np.stack([tiles[slot] for slot in slots]))
            encoded = self._model.encode_tiles(stacked.to(self._kernels.device))
            # Copies, so that evicting one tile frees its memory.
            self._rows.update(zip(slots, (rows.clone() for rows in encoded), strict=True))

    def _exchange(self, step: Step) -> None:
        """Each rank adds the rows of its own tiles to zeros, which leaves all with every tile's."""
        counts, kernels = list(step.tile_rows.values()), self._kernels
        shape = (sum(counts), self._model.decoder.hidden)
        joined = torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)
        for slot, rows in zip(step.tile_rows, joined.split(counts), strict=True):
            if slot in step.encode:
                rows.copy_(self._rows[slot])
        summed = self._ranks.all_reduce(joined).split(counts)
        self._rows.update(zip(step.tile_rows, (rows.clone() for rows in summed), strict=True))

    def _embed(self, chunks: list[Chunk], starts: list[int]) -> Tensor:
        token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
        embedded = self._model.decoder.embed(self._tensor(token_ids))
        for chunk, start in zip(chunks, starts, strict=False):
            if chunk.image_rows is None:
                continue
            offsets, slots, rows = chunk.image_rows
            for slot in set(slots.tolist()):
                own = slots == slot
                taken = self._rows[slot].index_select(0, self._tensor(rows[own]))
                embedded.index_copy_(0, self._tensor(start + offsets[own]), taken)
        return embedded

    def _locate(self, chunks: list[Chunk], starts: list[int]) -> tuple[Tensor, PagedBatch]:
        """Each token's position, and its place in the KV cache."""
        size, counts = self._block_size, np.diff(starts)
        tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int64)
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.blocks)] = chunk.blocks
        lengths = np.array([chunk.start for chunk in chunks]) + counts
        owners = np.repeat(np.arange(len(chunks)), counts)
        positions = np.arange(starts[-1]) + (lengths - starts[1:])[owners]
        slots = tables[owners, positions // size] * size + positions % size
        batch = PagedBatch(*map(self._tensor, (slots, starts, lengths, tables)))
        return self._tensor(positions), batch

    def _tensor(self, indices: object) -> Tensor:
        return torch.from_numpy(np.asarray(indices, np.int64)).to(self._kernels.device)
