"""The base of every object in a request: no field is unknown, and none is passed over."""

from collections.abc import Collection
from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from foveate.models.errors import suggestion


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    # Fields of OpenAI or vLLM that are refused, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Labels, which ask nothing of an answer.
    labels: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.labels or value in cls.unsupported.get(name, ()):
                continue
            if name in cls.unsupported:
                raise ValueError(f"Foveate does not support {name!r}: leave it out.")
            if name not in known:
                raise ValueError(f"Unknown field {name[:80]!r}. {suggestion(name[:80], known)}")
            kept[name] = value
        return kept


def one_or_a_list(input_type: Any) -> BeforeValidator:
    """As a union would be, but a mistake gives one message."""
    return BeforeValidator(
        lambda given: [given] if isinstance(given, str) else given,
        json_schema_input_type=input_type,
    )
