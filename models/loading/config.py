"""Typed reads from a checkpoint's JSON files, with errors that name the file and the key."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from foveate.models.errors import ModelError, UnsupportedVariantError

T = TypeVar("T")
KeyPath = tuple[str, ...]


@dataclass(slots=True)
class KeyUsage:
    """What the readers did with one file's keys."""

    read: set[KeyPath] = field(default_factory=set)
    sections: set[KeyPath] = field(default_factory=set)  # objects that were read key by key
    ignored: set[KeyPath] = field(default_factory=set)
    overruled: set[KeyPath] = field(default_factory=set)  # another value was assumed


@dataclass(eq=False)
class Config:
    """One JSON object. Records which keys were read, so that the others can be reported."""

    values: Mapping[str, Any]
    source: str
    usage: KeyUsage = field(default_factory=KeyUsage)
    _path: KeyPath = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # override those that `get` is given

    def optional(self, key: str, kind: type[T]) -> T | None:
        """The value, or None where it is absent or null."""
        self.usage.read.add((*self._path, key))
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if isinstance(value, list) and kind in (int, float):  # such as one value for each layer
            raise self.unsupported(key, f"is {value!r}, but only one number can run here")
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
            raise self.unsupported(key, f"is {value!r}, but only {', '.join(choices)} can run here")
        return choices[value]

    def expect(self, **supported: object) -> None:
        """Refuses settings that we do not implement, which would otherwise give wrong answers."""
        for key, value in supported.items():
            self.expect_any(key, value)

    def expect_any(self, key: str, *supported: object) -> None:
        found = self.optional(key, object)
        if found is not None and found not in supported:
            choices = " or ".join(map(repr, supported))
            raise self.unsupported(key, f"is {found!r}, but only {choices} can run here")

    def ignore(self, *patterns: str) -> None:
        """Declares keys that cannot change an answer. `*` matches any text."""
        self.usage.ignored.update(
            (*self._path, key) for key in self.values if matches(key, patterns)
        )

    def assume(self, /, **assumed: object) -> None:
        """Declares keys whose value comes from elsewhere. A different one is reported."""
        for key, value in assumed.items():
            same = self.values.get(key) == value
            (self.usage.ignored if same else self.usage.overruled).add((*self._path, key))

    def section(self, key: str) -> "Config":
        path = (*self._path, key)
        self.usage.sections.add(path)
        return Config(self.get(key, {}), self.source, self.usage, path)

    def unread(self) -> Iterator[tuple[KeyPath, object]]:
        """The keys that were neither read nor ignored, and their values. Null sets nothing."""
        for key, value in self.values.items():
            path = (*self._path, key)
            if path in self.usage.ignored or value is None or value == {}:
                continue
            if path in self.usage.sections and isinstance(value, Mapping):
                yield from Config(value, self.source, self.usage, path).unread()
            elif path not in self.usage.read:
                yield path, value

    def error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{'.'.join((*self._path, key))} in {self.source} {problem}.")

    def unsupported(self, key: str, problem: str) -> UnsupportedVariantError:
        """For a valid value that we do not implement. model_impl="auto" then tries transformers."""
        return UnsupportedVariantError(str(self.error(key, problem)))


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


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
