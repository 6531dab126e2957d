"""A prompt with {column} in it."""

import json
import re
from collections.abc import Callable
from typing import Self

import pyarrow as pa

from foveate.cluster.data.columns import column_values

# Only what reads as a name, so that the braces of a JSON example stay as they are.
_FIELD = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{(\w[\w .-]*)\}")


class Template:
    def __init__(self, texts: list[str], columns: list[str]) -> None:
        """The columns' values go between the texts."""
        self._texts = texts
        self.columns = columns

    @classmethod
    def parse(cls, prompt: str, column_for: Callable[[str], str]) -> Self:
        texts = [""]
        columns = []
        end = 0
        for match in _FIELD.finditer(prompt):
            texts[-1] += prompt[end : match.start()]
            end = match.end()
            if match[1]:
                texts[-1] += f"{{{match[1]}}}"
            else:
                texts.append("")
                columns.append(column_for(match[2]))
        texts[-1] += prompt[end:]
        return cls(texts, columns)

    def render(self, table: pa.Table) -> list[str | None]:
        """None for a row with a null in one of the columns, or with nothing to ask."""
        if not self.columns:
            return [self._texts[0]] * len(table)
        rows = zip(*(column_values(table, name) for name in self.columns), strict=True)
        return [self._fill(values) for values in rows]

    def _fill(self, values: tuple[object, ...]) -> str | None:
        if any(value is None for value in values):
            return None
        pairs = zip(map(_as_text, values), self._texts[1:], strict=True)
        prompt = self._texts[0] + "".join(value + text for value, text in pairs)
        return prompt if prompt.strip() else None


def _as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
