"""Range checks for options, with messages that give the name, the range and the value."""

import math
from numbers import Integral, Real


def check_int(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")


def check_float(
    name: str, value: object, least: float, most: float = math.inf, exclusive: bool = False
) -> float:
    """A finite number in the range. `exclusive` leaves out `least` itself."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and least <= number <= most and (number > least or not exclusive):
            return number
    limits = f"above {least}" if exclusive else f"of at least {least}"
    limits += f" and at most {most}" if most < math.inf else ""
    raise ValueError(f"{name} must be a number {limits}, not {value!r}.")


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
