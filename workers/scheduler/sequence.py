"""One answer's tokens, and its share of the caches."""

import hashlib
from array import array

import numpy as np

from foveate.processors.layout import KEY_BYTES, SEPARATOR, ProcessedPrompt
from foveate.workers.scheduler.encoder_cache import EncoderCacheEntry
from foveate.workers.step import ImageRows


class Sequence:
    def __init__(self, prompt: ProcessedPrompt) -> None:
        self.prompt = prompt  # kept to the end, with its pixels: preemption may need them again
        self.token_ids = list(prompt.token_ids)
        self.prompt_length = len(prompt.token_ids)
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.cached: int | None = None  # tokens that the prefix cache gave on first admission
        self.blocks = array("i")  # not a list, since each step copies all of them
        self.pins: dict[int, EncoderCacheEntry] = {}  # by index into the prompt's tile uses
        self.long_rope = False
        self.carried: int | None = None  # stands for a last token that is still on the device
        self._prefixes: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.token_ids) + (self.carried is not None)

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    def is_decoding(self) -> bool:
        """Whether all that is left to compute is the token that it last drew."""
        return self.prompt_length <= self.computed == len(self.token_ids) - (self.carried is None)

    def tokens(self, start: int, end: int) -> list[int]:
        known = self.token_ids[start:end]
        return known if self.carried is None or end < self.length else [*known, self.carried]

    def choose_rope(self, is_long: bool) -> None:
        """Keys that were rotated with one table are of no use with the other."""
        if is_long != self.long_rope:
            self.long_rope, self._prefixes = is_long, []

    def prefix(self, block: int, block_size: int) -> bytes:
        """A hash of everything up to the end of a full block, image rows included."""
        while len(self._prefixes) <= block:
            start = len(self._prefixes) * block_size
            before = self._prefixes[-1] if start else self._root()
            content = array("q", self.token_ids[start : start + block_size]).tobytes()
            self._prefixes.append(_digest(before + content + self._images(start, block_size)))
        return self._prefixes[block]

    def image_rows(self, count: int) -> ImageRows | None:
        """Where the next `count` tokens take rows from. Their tiles must be pinned."""
        span = self._image_span(self.computed, count)
        if span is None:
            return None
        prompt = self.prompt
        slot_of = np.full(len(prompt.tiles) + 1, SEPARATOR)  # SEPARATOR indexes the last entry
        for use, entry in self.pins.items():
            slot_of[prompt.tile_uses[use].tile] = entry.slot
        tiles, rows = prompt.layout[span].T
        return ImageRows(prompt.image_positions[span] - self.computed, slot_of[tiles], rows)

    def _root(self) -> bytes:
        return _digest(f"{self.long_rope}:{self.prompt.cache_salt}".encode())

    def _images(self, start: int, count: int) -> bytes:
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
        if start >= self.prompt_length:
            return None
        first, end = self.prompt.image_positions.searchsorted((start, start + count))
        return slice(first, end) if end > first else None


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
