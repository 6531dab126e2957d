"""The base class of every object in a request. It rejects unknown and unsupported fields."""

from collections.abc import Collection
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from foveate.models.errors import suggestion


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    # OpenAI's or vLLM's fields that are rejected, except with these values, which have no effect.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that only label a request, so that any value can be ignored.
    labels: ClassVar[Collection[str]] = ()
    # Fields that vLLM has replaced, each with an error message that names its replacement.
    replaced: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.labels or value in cls.unsupported.get(name, ()):
                continue
            if name in cls.unsupported:
                raise ValueError(f"Foveate does not support {name!r}: leave it out.")
            if name in cls.replaced:
                raise ValueError(cls.replaced[name])
            if name not in cls.model_fields:
                raise ValueError(
                    f"Unknown field {name[:80]!r}. {suggestion(name[:80], cls.model_fields)}"
                )
            kept[name] = value
        return kept
