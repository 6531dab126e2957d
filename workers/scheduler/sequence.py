"""One of a request's `n` outputs as the scheduler sees it: tokens, KV blocks and pinned items."""

import hashlib
import time
from array import array

import numpy as np
from numpy.typing import NDArray

from foveate.models.lora import NO_LORA, Adapter
from foveate.processors.layout import KEY_BYTES, SEPARATOR, ProcessedPrompt, Span, text_positions
from foveate.workers.drafts.drafter import Drafter
from foveate.workers.executor import Chunk, ImageRows, separator_slot
from foveate.workers.sampling.metadata import SamplingState
from foveate.workers.scheduler.encoder_cache import EncoderCacheEntry


class Sequence:
    def __init__(
        self, prompt: ProcessedPrompt, sampling: SamplingState, max_model_len: int
    ) -> None:
        self.prompt = prompt  # kept with its pixels, which are needed again after a preemption
        self.sampling = sampling
        self.drafter: Drafter | None = None
        self.adapter: Adapter | None = None
        self.lora_slot = NO_LORA  # the adapter's, while the sequence runs
        self.token_ids = list(prompt.token_ids)  # the last may be a placeholder: see `Chunk`
        self.prompt_length = len(prompt.token_ids)
        max_tokens = sampling.params.max_tokens or max_model_len
        self.max_length = min(self.prompt_length + max_tokens, max_model_len)
        self.needs_prompt_logprobs = False  # it then takes nothing from the prefix cache
        self.num_computed = 0  # tokens whose keys and values are in the KV cache
        self.num_cached = 0  # prefix cache hits on first admission
        self.admitted_at = 0.0  # on the monotonic clock; 0 until the first admission
        # One for each KV cache group, while it runs. A table only grows, or is replaced whole.
        self.block_tables: list[array[int]] = []
        self.first_blocks: list[int] = []  # a table's earlier entries have left its window
        self.pins: dict[int, EncoderCacheEntry] = {}  # by index into `prompt.item_uses`
        self.long_rope = False
        self.position_offset = 0  # after the prompt, a token's rope position minus its index
        if prompt.positions is not None:
            self.position_offset = int(prompt.positions.max()) + 1 - self.prompt_length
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
        """A hash of everything that the keys and values up to the end of a full block depend on."""
        hashes = self._block_hashes
        while len(hashes) <= block:
            start = len(hashes) * block_size
            end = start + block_size
            if start < self.prompt_length and (span := self.span_across(end)):
                end = span.end  # the block's tokens attend to the rest of the span
            parent = hashes[-1] if start else self._root_hash()
            tokens = array("q", self.token_ids[start:end]).tobytes()
            hashes.append(hashlib.sha256(parent + tokens + self._image_bytes(start, end)).digest())
        return hashes[block]

    def span_across(self, index: int) -> Span | None:
        """The bidirectional span that a cut before this token would split."""
        return next((span for span in self.prompt.spans if span.start < index < span.end), None)

    def prompt_chunk(self, start: int, end: int) -> Chunk:
        """A chunk that starts inside the prompt. The items of its image tokens must be pinned."""
        chunk = Chunk(self.token_ids[start:end], start, long_rope=self.long_rope)
        chunk.image_rows = self._image_rows(start, end)
        if self.prompt.positions is not None:
            generated = text_positions(np.arange(self.prompt_length, end) + self.position_offset)
            chunk.positions = np.concatenate([self.prompt.positions[start:end], generated])
        if self.prompt.spans:
            chunk.key_ends = self._key_ends(np.arange(start, end))
        return chunk

    def _image_rows(self, start: int, end: int) -> ImageRows | None:
        entries = self._layout_entries(start, end)
        if entries is None:
            return None
        # The layout's SEPARATOR indexes the last entry.
        slots = np.full(len(self.prompt.items) + 1, separator_slot(self.lora_slot))
        for use, entry in self.pins.items():
            slots[self.prompt.item_uses[use].item] = entry.slot
        items, rows = self.prompt.layout[entries].T
        return ImageRows(self.prompt.image_indices[entries] - start, slots[items], rows)

    def _key_ends(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        key_ends = indices + 1
        for span in self.prompt.spans:
            key_ends[(span.start <= indices) & (indices < span.end)] = span.end
        return key_ends

    def _root_hash(self) -> bytes:
        digest = self.adapter.digest if self.adapter else ""
        text = f"{self.long_rope}:{digest}:{self.prompt.cache_salt}"
        return hashlib.sha256(text.encode(errors="surrogatepass")).digest()  # JSON allows those

    def _image_bytes(self, start: int, end: int) -> bytes:
        """Text positions follow from those of the image tokens, so only those are hashed."""
        entries = self._layout_entries(start, end)
        if entries is None:
            return b""
        prompt = self.prompt
        indices = prompt.image_indices[entries]
        items, rows = prompt.layout[entries].T
        keys = (
            bytes(KEY_BYTES) if item == SEPARATOR else prompt.items[item].key
            for item in items.tolist()
        )
        positions = (
            text_positions(indices) if prompt.positions is None else prompt.positions[indices]
        )
        arrays = (indices, rows, positions, self._key_ends(indices))
        return b"".join([*(values.tobytes() for values in arrays), *keys])

    def _layout_entries(self, start: int, end: int) -> slice | None:
        """The layout's entries for the image tokens in [start, end)."""
        if start >= self.prompt_length:
            return None
        first, last = self.prompt.image_indices.searchsorted((start, end))
        return slice(first, last) if last > first else None
