"""Parameters of `repetition_detection`, which ends an answer that loops."""

from collections.abc import Mapping
from dataclasses import dataclass

from foveate.workers.config.checks import check_int, check_keys, invalid

_MAX_PATTERN_SIZE = 4096  # each size costs time in the engine's thread


@dataclass(frozen=True, slots=True)
class RepetitionDetectionParams:
    """vLLM's fields: an answer ends once it has `min_count` copies in a row of a token pattern."""

    max_pattern_size: int = 0  # 0 turns detection off
    min_pattern_size: int = 0  # 0 means 1
    min_count: int = 0

    def __post_init__(self) -> None:
        largest = check_int("max_pattern_size", self.max_pattern_size, 0, _MAX_PATTERN_SIZE)
        check_int("min_pattern_size", self.min_pattern_size, 0, largest)
        check_int("min_count", self.min_count, 2 if largest else 0)


def check_repetition_detection(name: str, value: object) -> RepetitionDetectionParams | bool | None:
    """Returns True for the preset for documents, and None for no detection."""
    if isinstance(value, bool):
        return value or None
    if isinstance(value, Mapping):
        fields = RepetitionDetectionParams.__dataclass_fields__
        given = check_keys(name, value, fields)
        if given and "max_pattern_size" not in given:
            raise ValueError(f"{name} needs max_pattern_size, the longest pattern in tokens.")
        value = RepetitionDetectionParams(**given)
    if not isinstance(value, RepetitionDetectionParams):
        raise invalid(name, "true, or a dict like {'max_pattern_size': 20, 'min_count': 5}", value)
    return value if value.max_pattern_size else None
