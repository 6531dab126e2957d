"""Checks of option values. Each returns the value, or raises an error that names the option."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from foveate.models.errors import suggestion

_TYPE_NAMES = {bool: "True or False", str: "a string", Mapping: "a dict"}


def invalid(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {value!r}.")


def check_type(name: str, value: object, kind: type) -> object:
    if not isinstance(value, kind):
        raise invalid(name, _TYPE_NAMES[kind], value)
    return value


def check_int(name: str, value: object, minimum: float, maximum: float | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if minimum <= number and (maximum is None or number <= maximum):
            return number
    limits = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise invalid(name, f"a whole number {limits}", value)


def check_float(
    name: str, value: object, minimum: float, maximum: float | None = None, min_open: bool = False
) -> float:
    """Accepts a finite number in the range. `min_open` excludes `minimum` itself."""
    if isinstance(value, Real) and not isinstance(value, bool) and _is_finite(value):
        number = float(value)
        meets_minimum = number > minimum if min_open else number >= minimum
        if meets_minimum and (maximum is None or number <= maximum):
            return number
    lower = f"above {minimum}" if min_open else f"of at least {minimum}"
    upper = "" if maximum is None else f" and at most {maximum}"
    raise invalid(name, f"a number {lower}{upper}", value)


def _is_finite(number: Any) -> bool:
    try:
        return math.isfinite(number)
    except OverflowError:  # an int that no float holds
        return False


def check_choice(name: str, value: Any, choices: Sequence[str]) -> Any:
    if value not in choices:
        raise invalid(name, f"{', '.join(choices[:-1])} or {choices[-1]}", value)
    return value


def check_list(name: str, values: object, item_type: type) -> list[Any]:
    """Returns a copy of a list of token ids, or of strings that are not empty."""
    if not isinstance(values, list | tuple | set | frozenset):
        raise invalid(name, "a list", values)
    if item_type is int:
        return [check_int(f"Each of {name}", number, 0) for number in values]
    if not all(isinstance(text, str) and text for text in values):
        raise ValueError(f"{name} must hold strings that are not empty, not {list(values)!r}.")
    return list(values)


def check_keys(name: str, values: Mapping[Any, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the entries that are not None."""
    for key in values:
        if key not in known:
            raise ValueError(f"{name} has no {key!r:.80}. {suggestion(str(key)[:80], known)}")
    return {key: value for key, value in values.items() if value is not None}


def unchecked(name: str, value: object) -> object:
    return value
