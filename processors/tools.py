"""Validates OpenAI's `tools`, `tool_choice` and `tool_calls`."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from foveate.models.errors import suggestion
from foveate.processors.errors import RequestError
from foveate.processors.json_depth import MAX_JSON_DEPTH, is_too_deep

TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
CALL_ID_LENGTH = 9  # Mistral's templates take only ids of nine letters and digits

_MAX_TOOLS = 512
_MAX_CHARACTERS = 2**19  # of all tools together
_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'parameters': <a JSON Schema>}}"


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # a JSON Schema of type object
    strict: bool  # whether a keyword that the grammar cannot enforce is an error


@dataclass(frozen=True, slots=True)
class ToolOffer:
    definitions: list[dict[str, Any]]  # of all tools, for the chat template
    callable: tuple[Tool, ...]
    required: bool
    parallel: bool


class PastCall(NamedTuple):
    """A call in an earlier message."""

    id: str
    name: str
    arguments: dict[str, Any]


def parse_offer(tools: object, choice: object, parallel: object) -> ToolOffer | None:
    """Returns None if the model may call nothing."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > _MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {_MAX_TOOLS}, each as {_EXAMPLE}.")
    if not isinstance(parallel, bool | None):
        raise RequestError("parallel_tool_calls must be true or false.")
    mode, names = _parse_choice(choice)
    if mode == "none" or (mode == "auto" and not tools):
        return None
    definitions = _plain_json(list(tools or ()), "tools")
    by_name = {tool.name: tool for tool in map(_parse_tool, definitions)}
    if not by_name:
        raise RequestError("tool_choice requires a call, and there are no tools: give some.")
    if len(by_name) < len(definitions):
        raise RequestError("Two tools have the same name: rename one.")
    for name in names or ():
        if name not in by_name:
            hint = suggestion(name[:128], by_name)
            raise RequestError(f"tool_choice names {name[:128]!r}, which is not in tools. {hint}")
    return ToolOffer(
        definitions,
        tuple(by_name[name] for name in dict.fromkeys(names or by_name)),
        required=mode != "auto",
        parallel=parallel is not False and mode != "named",
    )


def parse_calls(given: object) -> tuple[PastCall, ...]:
    if not isinstance(given, list | tuple | None):
        raise RequestError("A message's tool_calls must be a list.")
    return tuple(map(_parse_call, given or ()))


def short_call_id(given: object) -> str:
    """An id that every template takes. Equal ids stay equal."""
    if not isinstance(given, str):
        raise RequestError(f"A tool call's id must be a string, not {type(given).__name__}.")
    if len(given) == CALL_ID_LENGTH and given.isascii() and given.isalnum():
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]


def _parse_choice(choice: object) -> tuple[str, list[str] | None]:
    """The mode, and the names of the only tools that may be called."""
    match choice:
        case None:
            return "auto", None
        case "auto" | "none" | "required":
            return str(choice), None
        case {"type": "function", "function": {"name": str(name)}}:
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}}:
            return mode, [_function_of(tool, "A tool in allowed_tools")["name"] for tool in tools]
    raise RequestError(
        "tool_choice must be 'auto', 'none', 'required', or "
        "{'type': 'function', 'function': {'name': ...}}."
    )


def _function_of(given: object, what: str) -> Mapping[str, Any]:
    fields = given if isinstance(given, Mapping) else {}
    if (kind := fields.get("type") or "function") != "function":
        raise RequestError(f"{what} has the type {kind!r:.80}: Foveate supports only 'function'.")
    function = fields.get("function")
    if not isinstance(function, Mapping):
        raise RequestError(f"{what} must be as {{'type': 'function', 'function': {{...}}}}.")
    name = function.get("name")
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        raise RequestError(f"{what} needs a name of 1 to 128 letters, digits and any of _.:/-")
    return function


def _parse_tool(given: object) -> Tool:
    function = _function_of(given, "A tool")
    name = function["name"]
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise RequestError(f"The parameters of {name} must be a JSON Schema of type 'object'.")
    return Tool(name, schema | {"type": "object"}, function.get("strict") is True)


def _parse_call(given: Any) -> PastCall:
    function = _function_of(given, "A tool call")
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        raise RequestError(
            f"The arguments of a call of {function['name']} are not a JSON object. If max_tokens "
            "cut that call short, leave it out of the messages."
        )
    call_id = short_call_id(given.get("id") or "")
    return PastCall(call_id, function["name"], _plain_json(parsed, "A tool call's arguments"))


def _plain_json(value: object, name: str) -> Any:
    """A copy that the caller can no longer change."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must be valid JSON ({error}).") from None
    if len(text) > _MAX_CHARACTERS:
        raise RequestError(f"{name} may have at most {_MAX_CHARACTERS:,} characters: shorten them.")
    copy = json.loads(text)
    if is_too_deep(copy):
        raise RequestError(f"{name} may nest at most {MAX_JSON_DEPTH} deep: flatten them.")
    return copy
