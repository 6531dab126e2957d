"""One of a request's `n` outputs as the scheduler sees it: tokens, KV blocks and pinned tiles."""

import hashlib
import time
from array import array

import numpy as np

from foveate.processors.layout import KEY_BYTES, SEPARATOR, ProcessedPrompt
from foveate.workers.executor import ImageRows
from foveate.workers.sampling.metadata import SamplingState
from foveate.workers.scheduler.encoder_cache import EncoderCacheEntry


class Sequence:
    def __init__(
        self, prompt: ProcessedPrompt, sampling: SamplingState, max_model_len: int
    ) -> None:
        self.prompt = prompt  # kept with its pixels, which are needed again after a preemption
        self.sampling = sampling
        self.token_ids = list(prompt.token_ids)  # the last may be a placeholder: see `Chunk`
        self.prompt_length = len(prompt.token_ids)
        max_tokens = sampling.params.max_tokens or max_model_len
        self.max_length = min(self.prompt_length + max_tokens, max_model_len)
        self.num_computed = 0  # tokens whose keys and values are in the KV cache
        self.num_cached = 0  # prefix cache hits on first admission
        self.admitted_at = 0.0  # on the monotonic clock; 0 until the first admission
        self.block_table = array("i")  # not a list, since each step copies it
        self.pins: dict[int, EncoderCacheEntry] = {}  # by index into `prompt.tile_uses`
        self.long_rope = False
        self._block_hashes: list[bytes] = []

    def record_first_admission(self, num_cached: int) -> None:
        self.num_cached = num_cached
        self.admitted_at = time.monotonic()

    def set_long_rope(self, long_rope: bool) -> None:
        """Keys rotated with one rope table are useless with the other, so the hashes differ."""
        if long_rope != self.long_rope:
            self.long_rope = long_rope
            self._block_hashes = []

    def block_hash(self, block: int, block_size: int) -> bytes:
        """A hash of all tokens and image rows up to the end of a full block."""
        hashes = self._block_hashes
        while len(hashes) <= block:
            start = len(hashes) * block_size
            parent = hashes[-1] if start else self._root_hash()
            tokens = array("q", self.token_ids[start : start + block_size]).tobytes()
            content = parent + tokens + self._image_bytes(start, block_size)
            hashes.append(hashlib.sha256(content).digest())
        return hashes[block]

    def image_rows(self, count: int) -> ImageRows | None:
        """The encoder cache rows that the next `count` tokens take. Their tiles must be pinned."""
        span = self._image_span(self.num_computed, count)
        if span is None:
            return None
        slots = np.full(len(self.prompt.tiles) + 1, SEPARATOR)  # SEPARATOR indexes the last entry
        for use, entry in self.pins.items():
            slots[self.prompt.tile_uses[use].tile] = entry.slot
        tiles, rows = self.prompt.layout[span].T
        return ImageRows(self.prompt.image_positions[span] - self.num_computed, slots[tiles], rows)

    def _root_hash(self) -> bytes:
        return hashlib.sha256(f"{self.long_rope}:{self.prompt.cache_salt}".encode()).digest()

    def _image_bytes(self, start: int, count: int) -> bytes:
        span = self._image_span(start, count)
        if span is None:
            return b""
        tiles, rows = self.prompt.layout[span].T
        keys = (
            bytes(KEY_BYTES) if tile == SEPARATOR else self.prompt.tiles[tile].key
            for tile in tiles.tolist()
        )
        return b"".join([self.prompt.image_positions[span].tobytes(), rows.tobytes(), *keys])

    def _image_span(self, start: int, count: int) -> slice | None:
        """The layout entries of the image tokens among `count` tokens from `start`."""
        if start >= self.prompt_length:
            return None
        first, end = self.prompt.image_positions.searchsorted((start, start + count))
        return slice(first, end) if end > first else None
