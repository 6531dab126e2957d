"""The sizes at which graphs are captured, and the chunks that pad a step to one of them.

Padding writes to a spare KV block. It is made of chunks, so it has every input that a step has.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from foveate.workers.executor import BlockUpdate, Chunk
from foveate.workers.runner.state_inputs import token_states

_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)
# Above a few hundred tokens padding costs arithmetic, so sizes are at most an eighth apart.
_TOKEN_SIZES = (32, 64, 128, 192, *range(256, 2048, 128), *range(2048, 4096, 256))
_TOKEN_SPACING = 512  # from there on
_TILE_SIZES = (*range(1, 8), *range(8, 20, 2), *range(20, 32, 4))
_TILE_SPACING = 8


def decode_sizes(max_rows: int) -> list[int]:
    return list(_DECODE_SIZES[: bisect.bisect_left(_DECODE_SIZES, max_rows) + 1])


def token_sizes(most: int) -> list[int]:
    return _up_to(most, (*_TOKEN_SIZES, *range(4096, most, _TOKEN_SPACING))) if most > 2 else []


def tile_sizes(most: int) -> list[int]:
    return _up_to(most, (*_TILE_SIZES, *range(32, most, _TILE_SPACING))) if most else []


def _up_to(most: int, sizes: Sequence[int]) -> list[int]:
    return [*(size for size in sizes if size < most), most]


def next_size(sizes: Sequence[int], least: int) -> int | None:
    index = bisect.bisect_left(sizes, least)
    return sizes[index] if index < len(sizes) else None


def blank(tokens: int) -> Chunk:
    """Has sequence index 0, whose table has only the spare block."""
    return Chunk([0] * tokens, 0)


class Padded(NamedTuple):
    size: int  # of the graph
    chunks: list[Chunk]


class Example(NamedTuple):
    chunks: list[Chunk]
    sampled_chunks: list[int]
    block_updates: Sequence[BlockUpdate] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Padding:
    blocks: int  # the scheduler's, for each KV cache group
    block_size: int
    groups: int = 1
    max_rows: int = 0  # of the logits

    @property
    def spare_block(self) -> int:
        return self.blocks * self.groups

    def for_decode(self, chunks: list[Chunk], sizes: Sequence[int]) -> Padded | None:
        """None if no decode graph can run the chunks."""
        if not sizes:
            return None
        if any(len(c.token_ids) > 1 or c.image_rows for c in chunks):
            if any(len(c.token_ids) > 1 + c.num_drafts or c.image_rows for c in chunks):
                return None
            chunks = [row for chunk in chunks for row in _one_per_token(chunk)]
        if (size := next_size(sizes, len(chunks))) is None:
            return None
        return Padded(size, chunks + [blank(1)] * (size - len(chunks)))

    def for_prefill(self, chunks: list[Chunk], sizes: Sequence[int]) -> Padded | None:
        """Adds one chunk with the missing tokens, and then empty chunks."""
        tokens = sum(len(chunk.token_ids) for chunk in chunks)
        for size in sizes[bisect.bisect_left(sizes, tokens) :]:
            filled = [*chunks, blank(size - tokens)] if size > tokens else chunks
            # Fewer chunks than tokens, or attention would take the step for a decode step.
            missing = min(size - 1, self.max_rows + 1) - len(filled)
            if missing >= 0:
                return Padded(size, filled + [blank(0)] * missing)
        return None

    def decode_examples(self, size: int) -> Iterator[Example]:
        """As `cuda_graphs.Examples`. They write to the cache, so they must precede any step."""
        yield Example([blank(1)] * size, list(range(size)))
        live = min(size, self.blocks)
        updates = [update for row in range(live) for update in self._tables(1 + row, [row])]
        for start in range(min(2, self.block_size)):
            chunks = [Chunk([1 + row + start], start, seq_index=1 + row) for row in range(live)]
            yield Example(chunks + [blank(1)] * (size - live), list(range(live)), updates)

    def prefill_examples(self, size: int) -> Iterator[Example]:
        rows = min(size, self.max_rows)
        yield Example(self._filled(blank(size), size), [0] * rows)
        tokens = min(size - 1, self.blocks * self.block_size, 2 * self.block_size + 1)
        chunk = Chunk([1 + n % 7 for n in range(tokens)], 0, seq_index=1)
        updates = self._tables(1, range(-(-tokens // self.block_size)))
        yield Example(self._filled(chunk, size), [0], updates)

    def _tables(self, seq_index: int, blocks: Sequence[int]) -> list[BlockUpdate]:
        """Each group gets blocks of its own, since the groups share their buffers."""
        return [
            BlockUpdate(seq_index, group, 0, [group * self.blocks + block for block in blocks])
            for group in range(self.groups)
        ]

    def _filled(self, chunk: Chunk, size: int) -> list[Chunk]:
        padded = self.for_prefill([chunk], [size])
        assert padded is not None
        return padded.chunks


def _one_per_token(chunk: Chunk) -> list[Chunk]:
    """Lets a decode graph verify drafts: each token is a row, with the same block table.

    A layer caches all rows' keys and values before it attends, so a row sees those before it.
    """
    if not chunk.num_drafts:
        return [chunk]
    return [
        replace(
            chunk,
            token_ids=[token_id],
            start=chunk.start + offset,
            num_drafts=0,
            states=token_states(chunk.states, offset),
        )
        for offset, token_id in enumerate(chunk.token_ids)
    ]
