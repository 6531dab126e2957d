"""Repetition, frequency and presence penalties, from token counts that stay on the device."""

from collections.abc import Mapping
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from foveate.workers.sampling.metadata import Penalties, SamplingMetadata
from foveate.workers.transfers import Arrays, grown

# A token's mark is twice its count in the output, plus one if it is in the prompt.
_IN_PROMPT = 1
_IN_OUTPUT = 2


class _Additions:
    """Amounts to add to the ids and marks of a table's entries, which start at zero."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.columns: list[int] = []
        self.ids: list[int] = []
        self.marks: list[int] = []

    def add(self, row: int, columns: dict[int, int], token_id: int, first: int = 0) -> None:
        """Counts an output token. One that is not in `columns` gets the next, after `first`."""
        column = columns.get(token_id)
        self.ids.append(token_id if column is None else 0)
        if column is None:
            column = columns[token_id] = first + len(columns)
        self.rows.append(row)
        self.columns.append(column)
        self.marks.append(_IN_OUTPUT)

    def arrays(self, name: str, width: int) -> Arrays:
        """Indices into a flattened [rows, 2, width] table, and the amounts."""
        if not self.rows:
            return {}
        indices = np.array(self.rows, np.int64) * (2 * width) + np.array(self.columns, np.int64)
        return {
            f"{name}_indices": np.concatenate([indices, indices + width]),
            f"{name}_amounts": np.array(self.ids + self.marks, np.int32),
        }


class TokenCounts:
    """Each sequence's distinct tokens, in the order in which they came.

    That is far less to read than a count for every token of the vocabulary. The host knows only
    each token's column. `make_inputs` runs on the host, and `apply` must follow it.
    """

    def __init__(self, device: torch.device) -> None:
        self._columns: dict[int, dict[int, int]] = {}  # by sequence index, then by token id
        self._table = torch.zeros(0, 2, 0, dtype=torch.int32, device=device)  # ids, then marks
        self._factors = torch.zeros(0, len(Penalties._fields), dtype=torch.float32, device=device)
        self._width = 0  # the columns that this step reads

    def make_inputs(self, metadata: SamplingMetadata, vocab_size: int) -> Arrays:
        additions = _Additions()
        arrays = self._add_sequences(metadata, vocab_size, additions) if metadata.added else {}
        if not metadata.new_tokens:
            return arrays
        for seq_index, token_ids in metadata.new_tokens.items():
            columns = self._columns[seq_index]
            for token_id in token_ids:
                additions.add(seq_index, columns, token_id)
        rows = {row: n for row, n in metadata.seq_indices.items() if n in metadata.new_tokens}
        longest = max(map(len, map(self._columns.__getitem__, metadata.new_tokens)))
        self._width = max(longest + max(map(len, metadata.drafts.values()), default=0), 1)
        count = max(metadata.new_tokens) + 1
        self._table = grown(self._table, (count, 2, self._width))
        self._factors = grown(self._factors, (count, self._factors.shape[1]))
        arrays["penalty_rows"] = np.array([list(rows), list(rows.values())], np.int64)
        arrays |= additions.arrays("seen", self._table.shape[2])
        if metadata.drafts:
            arrays |= self._count_drafts(rows, metadata.drafts).arrays("draft", self._width)
        return arrays

    def apply(self, logits: Tensor, inputs: Mapping[str, Tensor]) -> None:
        if "penalty_rows" not in inputs:
            return
        if "new_penalties" in inputs:
            self._table.index_fill_(0, inputs["new_penalty_indices"], 0)
            self._factors.index_copy_(0, inputs["new_penalty_indices"], inputs["new_penalties"])
        if "seen_indices" in inputs:
            self._table.view(-1).index_add_(0, inputs["seen_indices"], inputs["seen_amounts"])
        rows, seq_indices = inputs["penalty_rows"]
        seen = self._table[:, :, : self._width].index_select(0, seq_indices)
        if "draft_indices" in inputs:
            seen.view(-1).index_add_(0, inputs["draft_indices"], inputs["draft_amounts"])
        # Unused columns repeat the first, so that all writes to a logit have the same value.
        token_ids, marks = seen.where(seen[:, 1:] > 0, seen[:, :, :1]).unbind(1)
        factors = self._factors.index_select(0, seq_indices)[:, :, None]
        in_output, in_prompt, frequency, presence = factors.unbind(1)
        repetition = in_prompt.where(marks & _IN_PROMPT > 0, in_output).where(marks > 0, 1.0)
        counts = marks >> 1
        flat = logits.view(-1)
        indices = token_ids.add(rows[:, None], alpha=logits.shape[1]).view(-1)
        values = flat.index_select(0, indices).view(marks.shape)
        values = torch.where(values > 0, values / repetition, values * repetition)
        values -= frequency * counts + presence * (counts > 0)
        flat.scatter_(0, indices, values.view(-1))

    def _add_sequences(
        self, metadata: SamplingMetadata, vocab_size: int, additions: _Additions
    ) -> Arrays:
        factors = {}
        for seq_index, settings in metadata.added.items():
            self._columns.pop(seq_index, None)
            if settings.penalties:
                factors[seq_index] = settings.penalties
                # Some families' image tokens are outside the vocabulary.
                distinct = [id_ for id_ in set(settings.prompt) if 0 <= id_ < vocab_size]
                columns = range(len(distinct))
                self._columns[seq_index] = dict(zip(distinct, columns, strict=True))
                additions.rows += repeat(seq_index, len(distinct))
                additions.columns += columns
                additions.ids += distinct
                additions.marks += repeat(_IN_PROMPT, len(distinct))
        if not factors:
            return {}
        return {
            "new_penalty_indices": np.array(list(factors), np.int64),
            "new_penalties": np.array(list(factors.values()), np.float32),
        }

    def _count_drafts(self, rows: dict[int, int], drafts: Mapping[int, list[int]]) -> _Additions:
        """Additions to the step's own copy of the rows, since a draft may be rejected."""
        additions = _Additions()
        for place, (row, seq_index) in enumerate(rows.items()):
            kept = self._columns[seq_index]
            new: dict[int, int] = {}
            for token_id in drafts.get(row, ()):
                additions.add(place, kept if token_id in kept else new, token_id, len(kept))
        return additions
