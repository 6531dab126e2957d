"""What a folder's rows come to: how many, their tokens, and their errors by cause."""

from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.data.columns import ERROR_CODE_COLUMN
from foveate.cluster.terminal import one_line

COLUMNS = ("finish_reason", "prompt_tokens", "generated_tokens", "detail_reduced", "error")


@dataclass(slots=True)
class Summary:
    rows: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    truncated: int = 0
    reduced: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # by cause

    @property
    def errors(self) -> int:
        return self.causes.total()

    def count(self, table: pa.Table, sign: int = 1) -> None:
        """A `sign` of -1 is for rows that are removed."""

        def total(values: pa.ChunkedArray) -> int:
            return sign * int(pc.sum(values, min_count=0).as_py())

        self.rows += sign * len(table)
        self.prompt_tokens += total(table["prompt_tokens"])
        self.generated_tokens += total(table["generated_tokens"])
        self.truncated += total(pc.equal(table["finish_reason"], "length"))
        self.reduced += total(table["detail_reduced"])
        for row in table.select(["error", ERROR_CODE_COLUMN]).drop_null().to_pylist():
            error = row["error"]
            cause = row[ERROR_CODE_COLUMN]
            self.causes[cause] += sign
            if sign > 0:
                self.examples.setdefault(cause, error)
            elif self.examples.get(cause) == error:
                del self.examples[cause]

    def error_lines(self) -> list[str]:
        return [
            one_line(
                f"  {count:,} {cause}"
                + f", such as: {self.examples.get(cause)}" * (cause in self.examples)
            )
            for cause, count in (+self.causes).most_common()
        ]
