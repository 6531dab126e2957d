"""Parameters of structured output: a JSON Schema, a regex, choices or a grammar."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from foveate.processors.json_depth import MAX_JSON_DEPTH, is_too_deep
from foveate.workers.config.checks import check_keys, check_type

_MAX_CHARACTERS = 2**17
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_JSON_ONLY = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


@dataclass(frozen=True, slots=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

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
        values = _without_none(given)  # so that a key which Foveate lacks may be null
        return cls(**check_keys("structured_outputs", values, cls.__dataclass_fields__))

    @classmethod
    def for_response_format(cls, given: object) -> Self | None:
        """Converts OpenAI's `response_format`. Returns None for plain text."""
        stated = _without_none(given) if isinstance(given, Mapping) else given
        if stated in (None, {"type": "text"}):
            return None
        match stated:
            case {"type": "json_object", **rest} if not rest:
                return cls(json_object=True)
            case {"type": "json_schema", "json_schema": Mapping() as spec, **rest} if not rest:
                if _without_none(spec).keys() <= {"name", "description", "schema", "strict"}:
                    schema = spec.get("schema")
                    return cls(json_object=True) if schema is None else cls(json=schema)
        raise ValueError(
            "response_format must be {'type': 'text'}, {'type': 'json_object'} or "
            "{'type': 'json_schema', 'json_schema': {'name': ..., 'schema': ...}}."
        )

    def __post_init__(self) -> None:
        kinds = [name for name in _KINDS if getattr(self, name) not in (None, False)]
        if len(kinds) != 1:
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(_KINDS)}.")
        check_type("disable_any_whitespace", self.disable_any_whitespace, bool)
        check_type("disable_additional_properties", self.disable_additional_properties, bool)
        check_type("json_object", self.json_object or False, bool)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(text := getattr(self, name), str | None):
                raise ValueError(f"{name} in structured_outputs must be a string.")
            _check_length(name, len(text or ""))
        for name in _JSON_ONLY:
            if getattr(self, name) and not kinds[0].startswith("json"):
                raise ValueError(f"{name} applies only to JSON, not to {kinds[0]}: leave it out.")
        if self.whitespace_pattern is not None and self.disable_any_whitespace:
            raise ValueError("Give whitespace_pattern or disable_any_whitespace, not both.")
        if kinds == ["choice"]:
            object.__setattr__(self, "choice", _checked_choices(self.choice))
        if kinds == ["json"]:
            object.__setattr__(self, "json", _schema_text(self.json))


def _without_none(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _checked_choices(given: Any) -> tuple[str, ...]:
    has_items = isinstance(given, list | tuple) and len(given) > 0
    if not has_items or not all(isinstance(text, str) and text for text in given):
        raise ValueError("choice in structured_outputs must be a list of strings, none empty.")
    _check_length("choice", sum(map(len, given)))
    return tuple(given)


def _schema_text(schema: Any) -> str:
    """Serializes a schema, so that it is plain data and the caller can no longer change it."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    too_deep = ValueError(
        f"The JSON Schema nests over {MAX_JSON_DEPTH} deep: flatten it with $defs."
    )
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, separators=(",", ":"))
        parsed = json.loads(text) if len(text) <= _MAX_CHARACTERS else None
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"The JSON Schema is not valid JSON ({error}).") from None
    _check_length("JSON Schema", len(text))
    if not isinstance(parsed, dict):
        raise ValueError("The JSON Schema must be an object, such as {'type': 'string'}.")
    if is_too_deep(parsed):
        raise too_deep
    return text


def _check_length(name: str, length: int) -> None:
    if length > _MAX_CHARACTERS:
        raise ValueError(
            f"The {name} has {length:,} characters, over the limit of {_MAX_CHARACTERS:,}: "
            "shorten it."
        )
