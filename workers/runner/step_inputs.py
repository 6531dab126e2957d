"""A step's chunks as the index arrays that the decoder takes."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from foveate.workers.step import Chunk

Indices = dict[str, NDArray[Any]]


def locate(chunks: Sequence[Chunk], block_size: int) -> Indices:
    """Each token with its position and its place in the KV cache, and the rows that are drawn."""
    token_ids, firsts, blocks, _, long_rope, draws = zip(*chunks, strict=True)
    counts = np.array(list(map(len, token_ids)), np.int64)
    starts = np.zeros(len(chunks) + 1, np.int64)
    ends = counts.cumsum(out=starts[1:])
    tables, lengths = _block_tables(blocks), counts + np.array(firsts, np.int64)
    owners = np.repeat(np.arange(len(chunks)), counts)
    positions: NDArray[np.int64] = np.arange(len(owners)) + (lengths - ends)[owners]
    return {
        "token_ids": np.fromiter(chain.from_iterable(token_ids), np.int64, len(owners)),
        "positions": positions,
        "long_rope": np.array(long_rope, np.int64)[owners],
        "slots": tables[owners, positions // block_size] * block_size + positions % block_size,
        "starts": starts,
        "lengths": lengths,
        "tables": tables,
        "drawn": ends[np.array([draw is not None for draw in draws])] - 1,
    }


def _block_tables(blocks: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Arrays are copied whole, so a long answer costs hardly more than a short one.

    A short row runs on into the next one's blocks, which its sequence's length never reaches.
    """
    flat, starts, width = array("i"), [], max(map(len, blocks))
    for own in blocks:
        starts.append(len(flat))
        flat.extend(own)
    flat += array("i", [0]) * width
    numbers = np.frombuffer(flat, np.intc).astype(np.int64)
    rows = np.ndarray((starts[-1] + 1, width), np.int64, numbers, strides=(8, 8))
    return rows[starts]


def place_images(
    chunks: Sequence[Chunk], starts: NDArray[Any], rows: Mapping[int, Tensor]
) -> tuple[list[Tensor], Indices]:
    """The tiles that the step reads, and which of their joined rows each image token takes."""
    placed = [
        (start + chunk.image_rows.offsets, chunk.image_rows.slots, chunk.image_rows.rows)
        for chunk, start in zip(chunks, starts, strict=False)
        if chunk.image_rows is not None
    ]
    if not placed:
        return [], {}
    tokens, slots, within = map(np.concatenate, zip(*placed, strict=True))
    distinct, tile_of = np.unique(slots, return_inverse=True)
    tiles = [rows[slot] for slot in distinct.tolist()]
    counts = np.array([len(tile) for tile in tiles])
    if (within >= counts[tile_of]).any():  # on a GPU, a wild index would end the process
        raise IndexError("the layout names a row that the tower did not give")
    return tiles, {
        "image_tokens": tokens,
        "image_rows": (counts.cumsum() - counts)[tile_of] + within,
    }


def with_carried(token_ids: Tensor, chosen: Tensor) -> Tensor:
    """Fills in the ids that stand for what the step before has `chosen`."""
    return token_ids.where(token_ids >= 0, chosen.index_select(0, (-1 - token_ids).clamp_(min=0)))
