"""The base class of every object in a request. It rejects unknown and unsupported fields."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from foveate.models.errors import suggestion
from foveate.processors.labels import Level, is_ignorable


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    # OpenAI's or vLLM's fields that are rejected, except with these values, which have no effect.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    level: ClassVar[Level] = "request"  # decides which other fields are only labels
    # Fields that are rejected with a message of their own, which says what to send instead.
    replaced: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        kept = {}
        for name, value in given.items():
            if name in known:
                if value is not None:
                    kept[name] = value
            elif is_ignorable(name, value, cls.level) or value in cls.unsupported.get(name, ()):
                continue
            elif name in cls.replaced:
                raise ValueError(cls.replaced[name])
            elif name in cls.unsupported:
                raise ValueError(f"Foveate does not support {name!r}: leave it out.")
            else:
                raise ValueError(f"Unknown field {name[:80]!r}. {suggestion(name[:80], known)}")
        return kept
