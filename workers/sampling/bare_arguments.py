"""The grammar of Gemma's arguments: JSON with bare, sorted keys, and a tag around each string."""

import json
from collections.abc import Callable

from foveate.workers.sampling.schemas import Schema, branches

_MAX_RULES = 4096
_ANY_KEY = "/[A-Za-z0-9_.-]+/"


class BareArguments:
    """Raises ValueError for a schema that it cannot express."""

    def __init__(
        self, root: Schema, rules: list[str], scalar: Callable[[Schema], str], strict: bool
    ) -> None:
        """Appends to `rules`. `scalar` gives the grammar of all but arrays and objects."""
        self._root = root
        self._rules = rules
        self._scalar = scalar
        self._strict = strict
        self._names: dict[str, str] = {}  # by schema, so that one may contain itself

    def value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            index, self._names[key] = self._reserve()
            bodies = [self._branch(branch) for branch in branches(schema, self._root)]
            self._rules[index] += " | ".join(bodies)
        return self._names[key]

    def _reserve(self, body: str = "") -> tuple[int, str]:
        if (index := len(self._rules)) > _MAX_RULES:
            raise ValueError("it is too large")
        self._rules.append(f"bare_{index}: {body}")
        return index, f"bare_{index}"

    def _branch(self, schema: Schema) -> str:
        if schema["type"] not in ("array", "object"):
            return self._scalar(schema)
        if self._strict and (lost := schema.keys() & {"enum", "prefixItems", "uniqueItems"}):
            raise ValueError(f"this model's arrays and objects cannot be held to {min(lost)!r}")
        return self._array(schema) if schema["type"] == "array" else self._object(schema)

    def _array(self, schema: Schema) -> str:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if type(least) is not int or not (most is None or type(most) is int):
            raise ValueError("minItems and maxItems must be whole numbers")
        if most == 0:
            return '"[" "]"'
        item = self.value(schema.get("items", {}))
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {item}){count}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        properties = schema.get("properties")
        required = schema.get("required", [])
        if properties is None:
            pair = f'{_ANY_KEY} ":" {self.value(schema.get("additionalProperties") or {})}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise ValueError("its properties or its required list is malformed")
        # The rest of the object from a key on: as its first pair, and after another pair.
        first = '"}"'
        later = '"}"'
        for key in sorted(properties, key=str.lower, reverse=True):
            if not key or set(key) & set(':,{}[]"'):
                raise ValueError(f"this model cannot write the parameter name {key!r:.80}")
            name = json.dumps(key + ":", ensure_ascii=False)
            pair = f"{name} {self.value(properties[key])} {later}"
            _, first = self._reserve(pair if key in required else f"{pair} | {first}")
            _, later = self._reserve(f'"," {pair}' if key in required else f'"," {pair} | {later}')
        return f'"{{" {first}'
