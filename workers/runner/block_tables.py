"""The block tables of all sequences. They stay on the device, and a step sends only new blocks."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.models.layers.cache_layout import group_key
from foveate.workers.executor import BlockUpdate
from foveate.workers.transfers import Arrays, grown, upload


class BlockTables:
    """A table for each KV cache group and sequence index. They grow as needed.

    The tables of index 0 are for padding, and have only the spare block. Beyond a sequence's end,
    its tables have that block or an earlier sequence's, which attention never reads.
    """

    def __init__(
        self, device: torch.device, block_size: int, spare_block: int, groups: int = 1
    ) -> None:
        self._block_size = block_size
        self._spare_block = spare_block
        # [groups, sequences, blocks]. The host has a copy, to compute the tokens' slots.
        self._tables = torch.full((groups, 1, 1), spare_block, dtype=torch.int64, device=device)
        self._host = np.full((groups, 1, 1), spare_block, np.int64)

    @torch.inference_mode()
    def update(self, updates: Sequence[BlockUpdate]) -> None:
        if not updates:
            return
        self._reserve(
            max(update.seq_index for update in updates) + 1,
            max(update.first + len(update.blocks) for update in updates),
        )
        _, rows, width = self._host.shape
        indices: list[int] = []
        blocks: list[int] = []
        for seq_index, group, first, new in updates:
            start = (group * rows + seq_index) * width + first
            indices += range(start, start + len(new))
            blocks += new
        changes = np.array([indices, blocks], np.int64)
        self._host.put(changes[0], changes[1])
        sent = upload({"changes": changes}, self._tables.device)["changes"]
        self._tables.view(-1).index_copy_(0, *sent.unbind())

    def slots(self, seq_indices: NDArray[np.int64], indices: NDArray[np.int64]) -> Arrays:
        """In each group, the KV slots of the tokens at these indices of these sequences."""
        columns, offsets = np.divmod(indices, self._block_size)
        self._reserve(1, int(columns.max(initial=0)) + 1)
        slots = self._host[:, seq_indices, columns] * self._block_size + offsets
        return {group_key("slots", n): np.ascontiguousarray(own) for n, own in enumerate(slots)}

    def gather(self, seq_indices: Tensor, max_length: int) -> dict[str, Tensor]:
        """Each group's tables of these sequences, as [sequences, blocks of the longest]."""
        width = max(-(-max_length // self._block_size), 1)
        self._reserve(1, width)
        tables = self._tables.narrow(2, 0, width).index_select(1, seq_indices)
        return {group_key("tables", group): own for group, own in enumerate(tables.unbind())}

    def _reserve(self, rows: int, width: int) -> None:
        groups, old_rows, old_width = self._host.shape
        if rows <= old_rows and width <= old_width:
            return
        tables = grown(self._tables, (groups, rows, width), self._spare_block)
        host: NDArray[np.int64] = np.full(tables.shape, self._spare_block, np.int64)
        host[:, :old_rows, :old_width] = self._host
        self._tables = tables
        self._host = host
