"""Counts a folder's rows, their tokens, and their errors by cause."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.data.columns import ERROR_CODE_COLUMN
from foveate.cluster.terminal import one_line

SUMMARY_COLUMNS = ("finish_reason", "prompt_tokens", "generated_tokens", "detail_reduced", "error")
_COUNTS = ("rows", "prompt_tokens", "generated_tokens", "truncated", "looped", "reduced", "causes")


@dataclass(frozen=True, slots=True)
class Summary:
    rows: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    truncated: int = 0
    looped: int = 0
    reduced: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # by cause

    @property
    def errors(self) -> int:
        return self.causes.total()

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        def total(values: pa.ChunkedArray) -> int:
            return int(pc.sum(values, min_count=0).as_py())

        failed = table.select([ERROR_CODE_COLUMN, "error"]).drop_null()
        causes = failed[ERROR_CODE_COLUMN].to_pylist()
        return cls(
            rows=len(table),
            prompt_tokens=total(table["prompt_tokens"]),
            generated_tokens=total(table["generated_tokens"]),
            truncated=total(pc.equal(table["finish_reason"], "length")),
            looped=total(pc.equal(table["finish_reason"], "repetition")),
            reduced=total(table["detail_reduced"]),
            causes=Counter(causes),
            examples={cause: failed["error"][causes.index(cause)].as_py() for cause in set(causes)},
        )

    def __add__(self, other: "Summary") -> "Summary":
        counts = {name: getattr(self, name) + getattr(other, name) for name in _COUNTS}
        return Summary(**counts, examples=other.examples | self.examples)

    def __sub__(self, other: "Summary") -> "Summary":
        counts = {name: getattr(self, name) - getattr(other, name) for name in _COUNTS}
        return Summary(**counts, examples=dict(self.examples.items() - other.examples.items()))

    def error_lines(self) -> list[str]:
        return [
            one_line(
                f"  {count:,} {cause}"
                + f", such as: {self.examples.get(cause)}" * (cause in self.examples)
            )
            for cause, count in self.causes.most_common()
        ]
