"""Writes the llguidance grammar of tool calls: the model's format around each tool's schema."""

import copy
import json
import re
from collections.abc import Collection, Mapping
from functools import partial

from foveate.processors.reply_format import CALL_ID, ArgumentTags, ToolFormat
from foveate.processors.tools import Tool, ToolOffer
from foveate.workers.sampling.bare_arguments import BareArguments
from foveate.workers.sampling.schemas import Schema, branches, forbid_additional_properties

# The spacing of `tojson`, which the model has seen in training.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_JSON_LEXEME = re.compile(r'"[^"]*"|.', re.DOTALL)
_WORDS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}


class ToolGrammar:
    """Raises ValueError for a schema that it cannot express."""

    def __init__(
        self, tool_format: ToolFormat, special_ids: Mapping[str, int], eos_ids: Collection[int]
    ) -> None:
        """`special_ids` has the tokens in the format that llguidance does not match as text."""
        self._format = tool_format
        self._special_ids = special_ids
        self._eos_ids = eos_ids
        tokens = sorted([CALL_ID, *special_ids], key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, tokens))})")
        self._rules: list[str] = []

    def source(self, offer: ToolOffer, after_trigger: bool, answer: str | None = None) -> str:
        """`answer` is the source of a grammar that the model may follow in place of calls."""
        form = self._format
        start = form.start.removeprefix(form.trigger) if after_trigger else form.start
        arguments = {tool.name: self._rule(self._arguments(tool)) for tool in offer.callable}

        def any_call(before: str, splits: bool = False) -> str:
            calls = []
            for name, rule in arguments.items():
                text = before + name + form.middle
                pieces = _JSON_LEXEME.findall(text) if splits else [text]
                calls.append(" ".join([*map(self._literal, pieces), rule]))
            return f"({' | '.join(calls)})"

        # The lexer takes the longest match, so a long literal would hide an answer's own "{".
        calls = any_call(start, splits=bool(answer) and not form.has_tag)
        if offer.parallel and form.between:
            calls += f" ({self._literal(form.between)} {any_call('')})*"
        calls += f" {self._literal(form.end)}"
        lark = "\n".join([f"start: {calls}{' | @answer' if answer else ''}", *self._rules])
        grammars = [{"lark_grammar": lark}]
        if answer:
            is_list = answer.lstrip().startswith("{")
            first, *rest = json.loads(answer)["grammars"] if is_list else [{"lark_grammar": answer}]
            grammars += [first | {"name": "answer"}, *rest]
        return json.dumps({"grammars": grammars})

    def _rule(self, body: str, prefix: str = "rule") -> str:
        """A name in capitals makes a terminal."""
        name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _literal(self, text: str) -> str:
        symbols = []
        for piece in filter(None, self._tokens.split(text)):
            token_id = self._special_ids.get(piece)
            if token_id in self._eos_ids:
                break
            if piece == CALL_ID:
                symbols.append(f"/[a-zA-Z0-9]{{{len(CALL_ID)}}}/")
            else:
                symbols.append(_quoted(piece) if token_id is None else f"<[{token_id}]>")
        return " ".join(symbols)

    def _arguments(self, tool: Tool) -> str:
        schema = copy.deepcopy(tool.parameters)
        forbid_additional_properties(schema)
        tool = tool._replace(parameters=schema)
        if tags := self._format.argument_tags:
            return self._tagged(tool, tags) or '""'
        if quote := self._format.quote:
            scalar = partial(self._scalar, tool=tool, quote=quote)
            return BareArguments(schema, self._rules, scalar, tool.strict).value(schema)
        return self._json(schema, tool)

    def _json(self, schema: Schema, tool: Tool) -> str:
        root = tool.parameters
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        options = _JSON_STYLE if tool.strict else _JSON_STYLE | _LENIENT
        return self._rule(f"%json {json.dumps(shared | schema | {'x-guidance': options})}")

    def _scalar(self, schema: Schema, tool: Tool, quote: str) -> str:
        if schema["type"] != "string":
            return self._json(schema, tool)
        return f"{self._literal(quote)} ({self._value(schema, tool, quote)})"

    def _tagged(self, tool: Tool, tags: ArgumentTags) -> str:
        """The arguments come in the schema's order, as they do in JSON."""
        root = tool.parameters
        properties = root.get("properties", {})
        required = root.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise ValueError(f"the properties or the required list of {tool.name} is malformed")
        is_combined = root.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
        if is_combined or not all(isinstance(key, str) and key in properties for key in required):
            raise ValueError(f"this model needs all arguments of {tool.name} under 'properties'")
        arguments = []
        for key, schema in properties.items():
            if tags.before_value in key:
                raise ValueError(f"this model cannot write the parameter name {key!r:.80}")
            values = [self._value(one, tool, tags.after_value) for one in branches(schema, root)]
            opening = self._literal(tags.before_key + key + tags.before_value)
            optional = "" if key in required else "?"
            arguments.append(f"({opening} ({' | '.join(values)})){optional}")
        return " ".join(arguments)

    def _value(self, schema: Schema, tool: Tool, closing: str) -> str:
        """A value and its closing tag."""
        kind = schema["type"]
        if kind in _WORDS and "enum" not in schema:
            return f"({_WORDS[kind]}) {self._literal(closing)}"
        if kind != "string":
            return f"{self._json(schema, tool)} {self._literal(closing)}"
        if "enum" in schema:
            return " | ".join(self._literal(value + closing) for value in schema["enum"])
        if tool.strict and "format" in schema:
            raise ValueError("this model's calls cannot be held to a string's 'format'")
        shortest = schema.get("minLength", 0)
        longest = schema.get("maxLength", "")
        if not f"{shortest}{longest}".isdecimal():
            raise ValueError("minLength and maxLength must be whole numbers")
        # One terminal with the text of the closing tag, or the string would run over that text.
        text_after = self._tokens.split(closing)[0]
        conditions = [
            f"/(?s:.{{{shortest},{longest}}})/",
            f"~(/(?s:.*)/ {_quoted(closing.rstrip())} /(?s:.*)/)",
        ]
        if "pattern" in schema:
            conditions.append(_search_pattern(str(schema["pattern"])))
        body = f"({' & '.join(conditions)}) {_quoted(text_after) if text_after else ''}"
        return f"{self._rule(body, 'TEXT')} {self._literal(closing.removeprefix(text_after))}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _search_pattern(pattern: str) -> str:
    """JSON Schema's patterns match anywhere in a string, unless they are anchored."""
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern.removeprefix("^")[: -1 if is_anchored_at_end else None]
    escapes = {"/": r"\/", "\n": r"\n"}
    inner = re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), inner)
    before = "" if pattern.startswith("^") else "(?s:.*)"
    return f"/{before}(?:{inner}){'' if is_anchored_at_end else '(?s:.*)'}/"
