"""Typed reads from a checkpoint's JSON files, with errors that name the file and the key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from foveate.models.errors import ModelError

T = TypeVar("T")
KeyPath = tuple[str, ...]


@dataclass(eq=False)
class Config:
    """One JSON object. Records which keys were read, so that unused overrides can be reported."""

    values: Mapping[str, Any]
    source: str
    keys_read: set[KeyPath] = field(default_factory=set)
    _path: KeyPath = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # override those that `get` is given

    def optional(self, key: str, kind: type[T]) -> T | None:
        """The value, or None where it is absent or null."""
        self.keys_read.add((*self._path, key))
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and not isinstance(value, kind):
            raise self.error(key, f"must be of type {kind.__name__}, not {value!r}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        value = self.optional(key, kind)
        if value is None:
            raise self.error(key, "is missing")
        return value

    def get(self, key: str, default: T) -> T:
        """The value, or `default`, whose type it must have. Configs often leave defaults out."""
        value = self.optional(key, type(default))
        return self.defaults.get(key, default) if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.require(key, int) if default is None else self.get(key, default)
        if value < 1:
            raise self.error(key, f"must be at least 1, not {value}")
        return value

    def ids(self, key: str) -> frozenset[int]:
        """One token id, a list of them, or none."""
        value = self.optional(key, object)
        if value is None:
            return frozenset()
        values: list[Any] = value if isinstance(value, list) else [value]
        if any(type(number) is not int for number in values):
            raise self.error(key, f"must be a token id or a list of them, not {value!r}")
        return frozenset(values)

    def pairs(self, key: str, default: list[list[int]], multiple: int) -> list[tuple[int, int]]:
        """A non-empty list of pairs of positive multiples of `multiple`."""
        values = self.get(key, default)
        for pair in values or [[]]:
            sides = pair if isinstance(pair, list) else []
            if len(sides) != 2 or any(type(n) is not int or n < 1 or n % multiple for n in sides):
                raise self.error(key, f"must list pairs of multiples of {multiple}, not {pair}")
        return [(first, second) for first, second in values]

    def choice(self, key: str, default: str, choices: Mapping[str, T]) -> T:
        value = self.get(key, default)
        if value not in choices:
            raise self.error(key, f"is {value!r}, but only {', '.join(choices)} can run here")
        return choices[value]

    def expect(self, **supported: object) -> None:
        """Refuses settings that we do not implement, which would otherwise give wrong answers."""
        for key, value in supported.items():
            found = self.optional(key, object)
            if found is not None and found != value:
                raise self.error(key, f"is {found!r}, but only {value!r} can run here")

    def section(self, key: str) -> "Config":
        return Config(self.get(key, {}), self.source, self.keys_read, (*self._path, key))

    def error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{'.'.join((*self._path, key))} in {self.source} {problem}.")


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `overrides` into a copy of `base`, recursively."""
    result = dict(base)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_nulls(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value is not None
    }


def leaf_paths(values: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from leaf_paths(value, (*prefix, key))
        else:
            yield (*prefix, key)
