"""The columns of the answers, with those that logprobs, choices or a JSON Schema add."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from foveate.cluster.data.columns import ERROR_CODE_COLUMN, INTERNAL_COLUMNS, OUTPUT_SCHEMA
from foveate.cluster.data.inference import RowOutput
from foveate.processors.errors import ErrorCode

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_JSON = pa.large_string()  # stands for a value with no one type, and becomes its JSON text
_TOKEN = [("token", pa.string()), ("token_id", pa.int64()), ("logprob", pa.float64())]
_STEP = pa.struct([*_TOKEN, ("top_logprobs", pa.list_(pa.field("element", pa.struct(_TOKEN))))])
_LOGPROBS = [
    ("cumulative_logprob", pa.float64()),
    ("logprobs", pa.list_(pa.field("element", _STEP))),
]


class AnswerColumns:
    def __init__(
        self,
        json_schema: Mapping[str, Any] | None,
        choices: Sequence[str] | None,
        has_logprobs: bool = False,
        has_responses: bool = False,
    ) -> None:
        self._kind = None if json_schema is None else _type_of(json_schema, json_schema, ())
        self._properties: dict[str, str] = {}  # by column
        more = [("label", pa.string()), ("probability", pa.float64())] if choices else []
        more += _LOGPROBS if has_logprobs else []
        more += [("response", pa.string())] if has_responses else []
        taken = {"id", *OUTPUT_SCHEMA.names, *dict(more)}
        if self._kind is not None and not pa.types.is_struct(self._kind):
            more.append(("answer", _stored(self._kind)))
        elif self._kind is not None:
            names = [field.name for field in self._kind]
            for field in self._kind:
                name = field.name
                while name in taken or (name != field.name and name in names):
                    name = f"answer_{name}"
                self._properties[name] = field.name
                more.append((name, _stored(field.type)))
        internal = [(name, pa.string()) for name in INTERNAL_COLUMNS]
        self.schema = pa.schema([*OUTPUT_SCHEMA, *more, *internal])

    def table(self, answers: list[RowOutput]) -> pa.Table:
        if self._kind is not None:
            answers = [answer if answer["error"] else self._typed(answer) for answer in answers]
        return pa.Table.from_pylist(answers, self.schema)

    def _typed(self, answer: RowOutput) -> RowOutput:
        if answer["finish_reason"] != "stop":
            error = "The answer was cut off before its JSON was complete: raise max_tokens."
            return answer | {"error": error, ERROR_CODE_COLUMN: ErrorCode.INCOMPLETE_JSON}
        try:
            value = _converted(json.loads(answer["generated_text"]), self._kind)
            own = {name: (value or {}).get(key) for name, key in self._properties.items()}
            typed = answer | (own or {"answer": value})
            pa.Table.from_pylist([typed], self.schema)
        except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
            fix = "bound its values in the schema"
            message = f"The answer does not fit its columns ({error}): {fix}."
            return answer | {"error": message, ERROR_CODE_COLUMN: ErrorCode.INCOMPLETE_JSON}
        return typed


def _type_of(schema: Any, root: Mapping[str, Any], within: tuple[str, ...]) -> pa.DataType:
    """Null for a value that is always null. `within` are the references being followed."""
    if not isinstance(schema, Mapping):
        return _JSON
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return _JSON if reference in within else _type_of(target, root, (*within, reference))
    if len(every := schema.get("allOf") or []) == 1 and "type" not in schema:
        return _type_of(every[0], root, within)
    if (options := schema.get("anyOf") or schema.get("oneOf")) and "type" not in schema:
        return _either([_type_of(option, root, within) for option in options])
    stated = schema.get("type") or ("object" if "properties" in schema else None)
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        stated = stated or [_NAMES.get(type(value)) for value in values]
    if isinstance(stated, list):
        return _either([_type_of({**schema, "type": one or "any"}, root, within) for one in stated])
    if stated == "array" and "prefixItems" not in schema:
        return pa.list_(_type_of(schema.get("items"), root, within))
    if stated == "object" and isinstance(properties := schema.get("properties"), Mapping):
        fields = [(name, _type_of(inner, root, within)) for name, inner in properties.items()]
        return pa.struct(fields) if fields else _JSON
    return pa.null() if stated == "null" else _SCALARS.get(str(stated), _JSON)


def _either(kinds: list[pa.DataType]) -> pa.DataType:
    distinct = set(kinds) - {pa.null()}
    if distinct == {pa.int64(), pa.float64()}:
        return pa.float64()
    return distinct.pop() if len(distinct) == 1 else _JSON


def _stored(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(pa.field("element", _stored(kind.value_type)))  # as Parquet names it
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _stored(field.type)) for field in kind])
    return pa.string() if kind == _JSON else kind


def _converted(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if kind == _JSON:
        return json.dumps(value, ensure_ascii=False)
    if pa.types.is_list(kind):
        return [_converted(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {field.name: _converted(value.get(field.name), field.type) for field in kind}
    return float(value) if kind == pa.float64() else value
