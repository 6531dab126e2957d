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

_Columns = dict[int, int]  # by token id


class _Additions:
    """Amounts to add to the ids and marks of a table's entries, which start at zero."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.columns: list[int] = []
        self.ids: list[int] = []
        self.marks: list[int] = []

    def add_output(self, tokens: Mapping[int, list[int]], columns: Mapping[int, _Columns]) -> None:
        """Counts each row's tokens. A new token gets the row's next column."""
        for row, token_ids in tokens.items():
            own = columns[row]
            for token_id in token_ids:
                self.rows.append(row)
                self.ids.append(0 if token_id in own else token_id)
                self.columns.append(own.setdefault(token_id, len(own)))
        self.marks += repeat(_IN_OUTPUT, len(self.rows) - len(self.marks))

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
        self._columns: dict[int, _Columns] = {}  # by sequence index
        self._table = torch.zeros(0, 2, 0, dtype=torch.int32, device=device)  # ids, then marks
        self._factors = torch.zeros(0, len(Penalties._fields), dtype=torch.float32, device=device)
        self._width = 0  # the columns that this step reads

    def make_inputs(self, metadata: SamplingMetadata, vocab_size: int) -> Arrays:
        additions = _Additions()
        arrays = self._add_sequences(metadata, vocab_size, additions) if metadata.added else {}
        if not metadata.new_tokens:
            return arrays
        additions.add_output(metadata.new_tokens, self._columns)
        rows = {row: n for row, n in metadata.seq_indices.items() if n in metadata.new_tokens}
        longest = max(map(len, map(self._columns.__getitem__, metadata.new_tokens)))
        self._width = max(longest + max(map(len, metadata.drafts.values()), default=0), 1)
        count = max(metadata.new_tokens) + 1
        self._table = grown(self._table, (count, 2, self._width))
        self._factors = grown(self._factors, (count, self._factors.shape[1]))
        arrays["penalty_offsets"] = np.array(list(rows), np.int64)[:, None] * vocab_size
        arrays["penalty_seq_indices"] = np.array(list(rows.values()), np.int64)
        arrays |= additions.arrays("seen", self._table.shape[2])
        if metadata.drafts:
            drafted = self._count_drafts(rows, metadata.drafts, vocab_size)
            arrays |= drafted.arrays("draft", self._width)
        return arrays

    def apply(self, logits: Tensor, inputs: Mapping[str, Tensor]) -> None:
        if "penalty_offsets" not in inputs:
            return
        if "new_penalties" in inputs:
            self._table.index_fill_(0, inputs["new_penalty_indices"], 0)
            self._factors.index_copy_(0, inputs["new_penalty_indices"], inputs["new_penalties"])
        if "seen_indices" in inputs:
            self._table.view(-1).index_add_(0, inputs["seen_indices"], inputs["seen_amounts"])
        seq_indices = inputs["penalty_seq_indices"]
        seen = self._table.narrow(2, 0, self._width).index_select(0, seq_indices)
        if "draft_indices" in inputs:
            seen.view(-1).index_add_(0, inputs["draft_indices"], inputs["draft_amounts"])
        # Unused columns repeat the first, so that all writes to a logit have the same value.
        token_ids, marks = seen.where(seen[:, 1:] > 0, seen[:, :, :1]).unbind(1)
        factors = self._factors.index_select(0, seq_indices)[:, :, None]
        in_output, in_prompt, frequency, presence = factors.unbind(1)
        repetition = in_prompt.where(marks & _IN_PROMPT > 0, in_output).where(marks > 0, 1.0)
        counts = marks >> 1
        flat = logits.view(-1)
        indices = (token_ids + inputs["penalty_offsets"]).view(-1)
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

    def _count_drafts(
        self, rows: dict[int, int], drafts: Mapping[int, list[int]], vocab_size: int
    ) -> _Additions:
        """Additions to the step's own copy of the rows, since a draft may be rejected."""
        additions = _Additions()
        for place, (row, seq_index) in enumerate(rows.items()):
            own = self._columns[seq_index]
            kept = len(own)
            # An n-gram of the prompt may have image tokens.
            draft = [id_ for id_ in drafts.get(row, ()) if id_ < vocab_size]
            additions.add_output({place: draft}, {place: own})
            while len(own) > kept:
                own.popitem()  # the newest
        return additions
