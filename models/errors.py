"""The errors for a model that cannot start, and a helper for messages about unknown names."""

import difflib
from collections.abc import Iterable


class ModelError(ValueError):
    """A model cannot be found, read or run as asked. The message gives the cause and the fix."""


class UnsupportedVariantError(ModelError):
    """A valid checkpoint has a setting that its native family lacks. transformers may run it."""


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or else lists all of them."""
    choices = sorted(known)
    if close := difflib.get_close_matches(str(name), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Leave it out."
