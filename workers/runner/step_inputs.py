"""Builds the decoder's index arrays from a step's chunks."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from foveate.processors.layout import text_positions
from foveate.workers.executor import Chunk
from foveate.workers.runner.block_tables import BlockTables
from foveate.workers.transfers import Arrays


def token_inputs(chunks: Sequence[Chunk], tables: BlockTables) -> Arrays:
    """Each token's id, position, KV slots and key end, and each chunk's bounds and sequence."""
    token_ids = [chunk.token_ids for chunk in chunks]
    counts = np.array(list(map(len, token_ids)), np.int64)
    starts = np.zeros(len(chunks) + 1, np.int64)
    ends = counts.cumsum(out=starts[1:])
    seq_indices = np.array([chunk.seq_index for chunk in chunks], np.int64)
    lengths = counts + np.array([chunk.start for chunk in chunks], np.int64)
    chunk_of = np.repeat(np.arange(len(chunks)), counts)
    indices: NDArray[np.int64] = np.arange(len(chunk_of)) + (lengths - ends)[chunk_of]
    offsets = np.array([chunk.position_offset for chunk in chunks], np.int64)
    positions = text_positions(indices + offsets[chunk_of])
    key_ends = indices + 1
    for number, chunk in enumerate(chunks):
        if chunk.positions is not None:
            positions[starts[number] : ends[number]] = chunk.positions
        if chunk.key_ends is not None:
            key_ends[starts[number] : ends[number]] = chunk.key_ends
    return {
        "token_ids": np.fromiter(chain.from_iterable(token_ids), np.int64, len(chunk_of)),
        "positions": positions,
        "long_rope": np.array([chunk.long_rope for chunk in chunks], np.int64)[chunk_of],
        "key_ends": key_ends,
        "starts": starts,
        "lengths": lengths,
        "seq_indices": seq_indices,
        **tables.slots(seq_indices[chunk_of], indices),
    }


def sampled_tokens(chunks: Sequence[Chunk], sampled_chunks: list[int]) -> NDArray[np.int64]:
    """For each row of the logits, its token's index in the step."""
    ends = np.array([len(chunk.token_ids) for chunk in chunks], np.int64).cumsum()
    chunk_of = np.array(sampled_chunks, np.int64)
    rows_to_end = chunk_of.searchsorted(chunk_of, "right") - np.arange(len(chunk_of))
    return np.asarray(ends[chunk_of] - rows_to_end)


def lora_inputs(chunks: Sequence[Chunk], arrays: Arrays) -> Arrays:
    """The LoRA slot of each token, and of each row of the logits."""
    by_chunk = np.array([chunk.lora_slot for chunk in chunks], np.int64)
    slots = by_chunk.repeat(np.diff(arrays["starts"]))
    return {"lora_slots": slots, "sampled_lora_slots": slots[arrays["sampled"]]}


def image_inputs(
    chunks: Sequence[Chunk], starts: NDArray[Any], rows: Mapping[int, Tensor]
) -> tuple[list[Tensor], Arrays]:
    """The encoder rows that the step reads, and each image token's row of their concatenation."""
    placed = [
        (start + chunk.image_rows.offsets, chunk.image_rows.slots, chunk.image_rows.rows)
        for chunk, start in zip(chunks, starts, strict=False)
        if chunk.image_rows is not None
    ]
    if not placed:
        return [], {}
    tokens, slots, within = map(np.concatenate, zip(*placed, strict=True))
    distinct, item_of = np.unique(slots, return_inverse=True)
    # Only the range that the step uses is copied, since a chunk may be a small part of its image.
    first = np.full(len(distinct), within.max())
    last = np.zeros_like(first)
    np.minimum.at(first, item_of, within)
    np.maximum.at(last, item_of, within)
    ranges = zip(distinct.tolist(), first.tolist(), last.tolist(), strict=True)
    parts = [rows[slot][low : high + 1] for slot, low, high in ranges]
    counts = last + 1 - first
    if counts.tolist() != list(map(len, parts)):  # on a GPU, a bad index kills the process
        raise IndexError("the layout names a row that the tower did not give")
    return parts, {
        "image_tokens": tokens,
        "image_rows": (counts.cumsum() - counts - first)[item_of] + within,
    }
