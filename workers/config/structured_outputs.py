"""The form that an answer must take, as callers state it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from foveate.models.errors import suggestion
from foveate.workers.config.checks import check_bool

MOST_CHARACTERS = 2**17
MOST_DEPTH = 64
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_FOR_JSON = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


@dataclass(frozen=True, slots=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    json: Any = None  # a JSON Schema: a dict, its text, or a pydantic model
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    @classmethod
    def parse(cls, given: object) -> Self:
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise ValueError("structured_outputs must be a dict, such as {'choice': ['a', 'b']}.")
        known = [field.name for field in fields(cls)]
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() - known:
            raise ValueError(f"structured_outputs has no {name!r}. {suggestion(name, known)}")
        return cls(**values)

    @classmethod
    def for_response_format(cls, given: object) -> Self | None:
        """OpenAI's way to say it. None for plain text."""
        match given:
            case {"type": "text", **rest} if not _stated(rest):
                return None
            case {"type": "json_object", **rest} if not _stated(rest):
                return cls(json_object=True)
            case {"type": "json_schema", "json_schema": Mapping() as named, **rest} if not _stated(
                rest
            ) and _stated(named) <= {"name", "description", "schema", "strict"}:
                schema = named.get("schema")
                return cls(json_object=True) if schema is None else cls(json=schema)
        raise ValueError(
            "response_format must be {'type': 'text'}, {'type': 'json_object'} or "
            "{'type': 'json_schema', 'json_schema': {'name': ..., 'schema': ...}}."
        )

    def __post_init__(self) -> None:
        kinds = [name for name in _KINDS if getattr(self, name) not in (None, False)]
        if len(kinds) != 1:
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(_KINDS)}.")
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            check_bool(name, getattr(self, name))
        check_bool("json_object", self.json_object or False)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(text := getattr(self, name), str | None):
                raise ValueError(f"{name} in structured_outputs must be a string.")
            _check_length(name, len(text or ""))
        if not kinds[0].startswith("json") and (used := [n for n in _FOR_JSON if getattr(self, n)]):
            raise ValueError(f"{used[0]} applies only to JSON, not to {kinds[0]}: leave it out.")
        if self.whitespace_pattern is not None and self.disable_any_whitespace:
            raise ValueError("Give whitespace_pattern or disable_any_whitespace, not both.")
        if kinds == ["choice"]:
            object.__setattr__(self, "choice", _checked_choices(self.choice))
        if kinds == ["json"]:
            object.__setattr__(self, "json", _schema_text(self.json))


def _stated(fields: Mapping[Any, Any]) -> set[Any]:
    return {name for name, value in fields.items() if value is not None}


def _checked_choices(given: Any) -> tuple[str, ...]:
    listed = isinstance(given, list | tuple) and all(isinstance(one, str) and one for one in given)
    if not listed or not given:
        raise ValueError("choice in structured_outputs must be a list of strings, none empty.")
    _check_length("choice", sum(map(len, given)))
    return tuple(given)


def _schema_text(schema: Any) -> str:
    """As text it is plain data, and no later change to the caller's dict can reach it."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    too_deep = ValueError(f"The JSON Schema nests over {MOST_DEPTH} deep: flatten it with $defs.")
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, separators=(",", ":"))
        level = [json.loads(text)] if len(text) <= MOST_CHARACTERS else []
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"The JSON Schema is not valid JSON ({error}).") from None
    _check_length("JSON Schema", len(text))
    if not isinstance(level[0], dict):
        raise ValueError("The JSON Schema must be an object, such as {'type': 'string'}.")
    for _ in range(MOST_DEPTH):
        children = (n for one in level for n in (one.values() if isinstance(one, dict) else one))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return text


def _check_length(name: str, length: int) -> None:
    if length > MOST_CHARACTERS:
        raise ValueError(
            f"The {name} has {length:,} characters, over the limit of {MOST_CHARACTERS:,}: "
            "shorten it."
        )
