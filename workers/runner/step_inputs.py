"""Builds the decoder's index arrays from a step's chunks."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from foveate.workers.executor import Chunk
from foveate.workers.transfers import Arrays


def token_inputs(chunks: Sequence[Chunk], block_size: int) -> Arrays:
    """Each token's id, position and KV cache slot, and each chunk's bounds and block table."""
    token_ids = [chunk.token_ids for chunk in chunks]
    counts = np.array(list(map(len, token_ids)), np.int64)
    starts = np.zeros(len(chunks) + 1, np.int64)
    ends = counts.cumsum(out=starts[1:])
    tables = _stack_block_tables([chunk.block_table for chunk in chunks])
    lengths = counts + np.array([chunk.start for chunk in chunks], np.int64)
    chunk_of = np.repeat(np.arange(len(chunks)), counts)
    positions: NDArray[np.int64] = np.arange(len(chunk_of)) + (lengths - ends)[chunk_of]
    return {
        "token_ids": np.fromiter(chain.from_iterable(token_ids), np.int64, len(chunk_of)),
        "positions": positions,
        "long_rope": np.array([chunk.long_rope for chunk in chunks], np.int64)[chunk_of],
        "slots": tables[chunk_of, positions // block_size] * block_size + positions % block_size,
        "starts": starts,
        "lengths": lengths,
        "tables": tables,
    }


def _stack_block_tables(block_tables: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Copies each table in one piece, so a long sequence costs hardly more than a short one.

    A short row is padded with the next rows' blocks, which attention never reads.
    """
    flat = array("i")
    starts = []
    width = max(map(len, block_tables))
    for table in block_tables:
        starts.append(len(flat))
        flat.extend(table)
    flat += array("i", [0]) * width
    numbers = np.frombuffer(flat, np.intc).astype(np.int64)
    rows = np.ndarray((starts[-1] + 1, width), np.int64, numbers, strides=(8, 8))
    return rows[starts]


def image_inputs(
    chunks: Sequence[Chunk], starts: NDArray[Any], rows: Mapping[int, Tensor]
) -> tuple[list[Tensor], Arrays]:
    """The tiles that the step reads, and the row of their concatenation for each image token."""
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
    if (within >= counts[tile_of]).any():  # on a GPU, a bad index kills the process
        raise IndexError("the layout names a row that the tower did not give")
    return tiles, {
        "image_tokens": tokens,
        "image_rows": (counts.cumsum() - counts)[tile_of] + within,
    }
