"""Reads and tightens JSON Schemas, for the grammars and for the parser of tool calls."""

import json
from typing import Any

Schema = dict[str, Any]

_MAX_BRANCHES = 256
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANY_TYPE = [name for name in _TYPES.values() if name != "integer"]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema's alternatives, each with one `type`. Raises ValueError if it is malformed."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending and not found:
            raise ValueError("a parameter's schema allows no value")
        if not pending:
            return found
        own = pending.pop()
        own = {} if own is True else own
        if not isinstance(own, dict):
            raise ValueError("a parameter's schema is not an object")
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in own), None)
        rest = {name: value for name, value in own.items() if name != key}
        if key == "$ref":
            pending.append(_resolve(own[key], root) | rest)
        elif key == "allOf":
            pending.append({n: v for one in _objects(own[key]) for n, v in one.items()} | rest)
        elif key:
            pending += [one | rest for one in _objects(own[key])]
        else:
            found += _by_type(own)
    raise ValueError("a parameter's schema has too many alternatives")


def value_as_json(text: str, types: set[str]) -> str:
    """The JSON of a value that was written without quotes, and may have any of these types."""
    as_json = _PYTHON_WORDS.get(text, text)
    try:
        value = json.loads(as_json)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    kind = _TYPES[type(value)]
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return as_json if fits or "string" not in types else json.dumps(text, ensure_ascii=False)


def _by_type(schema: Schema) -> list[Schema]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        kinds = dict.fromkeys(map(type, values))
        return [{"type": _TYPES[k], "enum": [v for v in values if type(v) is k]} for k in kinds]
    stated = schema.get("type", _ANY_TYPE)
    names = stated if isinstance(stated, list) else [stated]
    if not all(name in _TYPES.values() for name in names):
        raise ValueError(f"a parameter has the type {stated!r:.80}")
    return [schema | {"type": name} for name in names]


def _objects(given: Any) -> list[Schema]:
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise ValueError("anyOf, oneOf and allOf take a list of schemas")
    return given


def _resolve(reference: Any, root: Schema) -> Schema:
    first, *steps = str(reference).split("/")
    target: Any = root if first == "#" else None
    for step in steps:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        raise ValueError(f"$ref {reference!r:.80} is not in the schema")
    return target


def forbid_additional_properties(schema: Any) -> None:
    if isinstance(schema, dict):
        for name, child in schema.items():
            if name in ("properties", "patternProperties", "$defs", "definitions"):
                forbid_additional_properties(
                    list(child.values()) if isinstance(child, dict) else None
                )
            elif name not in ("const", "enum", "default", "examples"):
                forbid_additional_properties(child)
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
    elif isinstance(schema, list):
        for child in schema:
            forbid_additional_properties(child)
