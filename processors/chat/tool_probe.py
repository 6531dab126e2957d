"""Derives a model's `ToolFormat` by running its chat template on sample calls."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from foveate.processors.errors import RequestError
from foveate.processors.prompts import Message
from foveate.processors.reply_format import CALL_ID, ArgumentTags, ToolFormat
from foveate.processors.tools import TOOL_NAME, PastCall

# Takes the messages and the tools' definitions.
Render = Callable[[Sequence[Message], list[dict[str, Any]]], str]

_KEYS = ("sample_key_a", "sample_key_b")
_VALUES = ("sample value a", "sample value b")
_ARGUMENTS = dict(zip(_KEYS, _VALUES, strict=True))
_CALLS = (
    PastCall("sampleid1", "sample_tool_a", _ARGUMENTS),
    PastCall("sampleid2", "sample_tool_b", _ARGUMENTS),
)
_DESCRIPTION = "A sample description."
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": call.name,
            "description": _DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": key} for key in _KEYS},
                "required": list(_KEYS),
            },
        },
    }
    for call in _CALLS
]
_QUESTION = Message("user", ["a sample question"])
_ANSWER = "a sample answer"
_RESULT = "a sample result"
_AS_JSON = re.compile(
    rf'\{{\s*"{_KEYS[0]}":\s*"{_VALUES[0]}",\s*"{_KEYS[1]}":\s*"{_VALUES[1]}"\s*\}}'
)
_WITH_BARE_KEYS = re.compile(
    rf"\{{{_KEYS[0]}:(?P<quote><[^<>]+>){_VALUES[0]}(?P=quote),"
    rf"{_KEYS[1]}:(?P=quote){_VALUES[1]}(?P=quote)\}}"
)
_IN_TAGS = re.compile(
    rf"(?P<before_key><[^<]*){_KEYS[0]}(?P<before_value>.+?){_VALUES[0]}"
    rf"(?P<after_value>\s*<[^<>]+>\s*)(?P=before_key){_KEYS[1]}(?P=before_value){_VALUES[1]}"
    r"(?P=after_value)",
    re.DOTALL,
)


def derive_tool_format(render: Render) -> ToolFormat | None:
    """None unless the template shows tools, calls and results, in a form that we can read."""
    plain = _try(render, [_QUESTION, Message("assistant", [_ANSWER])])
    before, found, after = plain.partition(_ANSWER)
    if not found or _DESCRIPTION not in before:
        return None

    def written(calls: tuple[PastCall, ...]) -> str:
        text = _try(render, [_QUESTION, Message("assistant", [""], calls)])
        for call in calls:
            text = text.replace(call.id, CALL_ID)
        shared = os.path.commonprefix([before, text])  # noqa: RUF071 (these are not paths)
        own = text[len(re.sub(r"[<\[][^<>\[\]\s]*$", "", shared)) :]  # no tag is cut in two
        return own.strip().removesuffix(after.strip()).strip()

    one = written(_CALLS[:1])
    start, name, rest = one.partition(_CALLS[0].name)
    arguments = _AS_JSON.search(rest) or _WITH_BARE_KEYS.search(rest) or _IN_TAGS.search(rest)
    if not (start and name and arguments) or name in rest:
        return None
    if start[0] not in "<[{" or TOOL_NAME.match(rest):  # no tag to find, or no end of the name
        return None
    middle = rest[: arguments.start()]
    end = rest[arguments.end() :]
    first = one.removesuffix(end)
    second = _CALLS[1].name + rest
    two = written(_CALLS)
    has_both = two.startswith(first) and two.endswith(second)
    tool_format = ToolFormat(
        start,
        middle,
        end,
        between=two[len(first) : -len(second)] if has_both else None,
        argument_tags=ArgumentTags(**arguments.groupdict()) if arguments.re is _IN_TAGS else None,
        quote=arguments.groupdict().get("quote"),
    )
    reply = Message("assistant", [""], _CALLS[:1])
    result = Message("tool", [_RESULT], tool_call_id=_CALLS[0].id, tool_name=_CALLS[0].name)
    for as_text in (True, False):
        if _RESULT in _try(render, [_QUESTION, reply, replace(result, as_text=as_text)]):
            return replace(tool_format, results_as_text=as_text)
    return None


def _try(render: Render, messages: Sequence[Message]) -> str:
    try:
        return render(messages, _TOOLS)
    except RequestError:
        return ""
