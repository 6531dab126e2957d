"""vLLM's `EngineArgs`: the keywords of `LLM` as a mutable dataclass."""

from dataclasses import field, make_dataclass
from typing import Any

from foveate.models.errors import suggestion
from foveate.workers.config.declaration import declared_options
from foveate.workers.config.options import DEFAULT_MODEL, EngineOptions
from foveate.workers.config.vllm_options import VLLM_OPTIONS

_SECRETS = {option.name for option in declared_options(EngineOptions) if option.secret}
_NAMES = [name for name in (*EngineOptions.__dataclass_fields__, *VLLM_OPTIONS) if name != "model"]
_Fields: Any = make_dataclass(
    "EngineArgs",
    [
        ("model", Any, field(default=DEFAULT_MODEL)),
        *((n, Any, field(default=None, kw_only=True, repr=n not in _SECRETS)) for n in _NAMES),
    ],
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """None selects an option's default. The values are checked when an engine starts."""

    def __init__(self, model: Any = DEFAULT_MODEL, **options: Any) -> None:
        for name, value in options.items():
            setattr(self, name, value)
        super().__init__(model, **options)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "model" and name not in _NAMES:  # `asdict` would silently leave it out
            raise TypeError(f"Foveate has no option {name!r}. {suggestion(name, _NAMES)}")
        super().__setattr__(name, value)


AsyncEngineArgs = EngineArgs
