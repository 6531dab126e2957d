"""What a folder's rows come to: how many, their tokens, and their errors by cause."""

import re
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

COLUMNS = ("finish_reason", "prompt_tokens", "generated_tokens", "detail_reduced", "error")
# Stored rows have only their messages. The first match counts.
_CAUSES = {
    "download failed": r"Cannot fetch",
    "image too large": r"Cannot read .* over the limit of",
    "damaged or not an image": r"Cannot (decode|read .*: it is )|The data URL",
    "file not readable": r"Cannot read|.* is not a file",
    "too long": r"The prompt (takes|has [\d,]+ characters)",
    "empty cell": r"The row( has no image|'s prompt)",
    "incomplete JSON": r"The answer ",
    "model or worker failed": r"The model failed|The row ended",
    "bad parameters": r"",
}


def cause_of(error: str) -> str:
    return next(cause for cause, start in _CAUSES.items() if re.match(start, error, re.DOTALL))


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
        for error in table["error"].drop_null().to_pylist():
            cause = cause_of(error)
            self.causes[cause] += sign
            if sign > 0:
                self.examples.setdefault(cause, error)
            elif self.examples.get(cause) == error:
                del self.examples[cause]

    def error_lines(self) -> list[str]:
        return [
            f"  {count:,} {cause}"
            + f", such as: {self.examples.get(cause)}" * (cause in self.examples)
            for cause, count in (+self.causes).most_common()
        ]
