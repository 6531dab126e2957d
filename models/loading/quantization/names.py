"""Matches a module against a config's lists.

Tools write the names that the model had in their release of transformers, which often differ from
the checkpoint's by a `model` or a `language_model`.
"""

import re
from collections.abc import Iterable

from foveate.models.loading.config import Config

_WRAPPERS = ("model", "language_model")
_PREFIXES = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_within(names: Iterable[str], scopes: Iterable[str]) -> bool:
    """Whether a scope is a run of whole parts of a name. `*` and `.*` match any text."""
    plain = [f".{_plain_name(name)}." for name in names]
    for scope in scopes:
        pieces = map(re.escape, re.split(r"\.?\*", f".{_plain_name(scope).strip('.')}."))
        pattern = ".*".join(pieces)
        if any(re.search(pattern, name) for name in plain):
            return True
    return False


def matches_regex(name: str, pattern: str) -> bool:
    """From the name's start, under any of the prefixes that it may have had."""
    plain = _plain_name(name)
    return any(re.match(pattern, form) for form in (name, *(p + plain for p in _PREFIXES)))


def read_names(config: Config, *keys: str) -> tuple[str, ...]:
    """All the names in these lists, which may be lists of lists."""
    names = []
    for key in keys:
        for item in config.optional(key, list) or ():
            names += item if isinstance(item, list) else [item]
        if not all(isinstance(name, str) for name in names):
            raise config.error(key, "must list names of modules")
    return tuple(names)


def check_regex(config: Config, key: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise config.error(key, f"has {pattern!r}, which is no regex ({error})") from None
