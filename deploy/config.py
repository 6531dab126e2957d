"""The server's config, from a YAML file, flags or Ray Serve's `args`.

`settings.py` declares the keys that have flags. The other keys are declared here.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    create_model,
    model_validator,
)

from foveate.deploy.protocol.errors import first_error
from foveate.deploy.settings import HttpSettings, ReplicaSettings, ServerSettings
from foveate.models.errors import suggestion
from foveate.workers.config.declaration import Option, declared_options
from foveate.workers.config.options import EngineOptions

_DEFAULT_IMAGE_LIMIT = 64
_QUEUE_DEPTH = 1024

_OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
_Name = Annotated[str, Field(min_length=1)]
_ITEM_TYPES: dict[Any, Any] = {str: _Name, IPv4Network | IPv6Network: IPvAnyNetwork}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config["extra"] == "forbid":
            for name in given.keys() - cls.model_fields.keys():
                hint = suggestion(name, cls.model_fields)
                if name in HttpSettings.__dataclass_fields__:
                    hint = "It is a flag of `foveate serve`, or one of Serve's http_options."
                elif name in EngineOptions.__dataclass_fields__:
                    hint = "It belongs in an entry of `models`."
                raise ValueError(f"Unknown setting {name!r}. {hint}")
        return given


def _config_key(option: Option) -> tuple[Any, Any]:
    """Returns the pydantic type and field for a declared setting."""
    annotation = option.annotation
    default = option.default
    if option.kind in (int, float):
        minimum: dict[str, Any] = {"gt" if option.min_open else "ge": option.min}
        annotation = Annotated[annotation, Field(**minimum, le=option.max)]
    elif option.kind is Sequence:
        (item,) = get_args(annotation)
        annotation = Annotated[list[_ITEM_TYPES.get(item, item)], _OneOrMore]  # type: ignore[misc]
        default = list(default)
    if option.check:
        annotation = Annotated[annotation, AfterValidator(partial(option.check, option.name))]
    if default is None:
        annotation |= None
    return annotation, Field(default, repr=not option.secret)


def _section(settings: type) -> type[_Section]:
    keys: dict[str, Any] = {
        option.name: _config_key(option) for option in declared_options(settings)
    }
    return create_model(settings.__name__, __base__=_Section, **keys)


if TYPE_CHECKING:  # a type checker cannot follow `create_model`
    _ReplicaKeys = ReplicaSettings
    _ServerKeys = ServerSettings
else:
    _ReplicaKeys = _section(ReplicaSettings)
    _ServerKeys = _section(ServerSettings)


class Autoscaling(_Section):
    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt
    initial_replicas: NonNegativeInt | None = None
    target_ongoing_requests: PositiveFloat | None = None
    upscale_delay_s: NonNegativeFloat = 30
    downscale_delay_s: NonNegativeFloat = 600

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        initial = self.min_replicas if self.initial_replicas is None else self.initial_replicas
        if not self.min_replicas <= initial <= self.max_replicas:
            raise ValueError("It needs min_replicas <= initial_replicas <= max_replicas.")
        return self


class ServedModelConfig(_ReplicaKeys, _Section):
    """An entry of `models`. Any undeclared key is an engine option."""

    model_config = ConfigDict(extra="allow")

    model: _Name
    autoscaling: Autoscaling | None = None
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.replicas and self.autoscaling:
            raise ValueError("Give replicas or autoscaling, not both.")
        try:
            self.options  # noqa: B018
        except TypeError as error:
            raise ValueError(str(error)) from None
        return self

    @cached_property
    def options(self) -> EngineOptions:
        given = dict(self.model_extra or {})
        if isinstance(limits := given.get("limit_mm_per_prompt") or {}, Mapping):
            given["limit_mm_per_prompt"] = {"image": _DEFAULT_IMAGE_LIMIT, **limits}
        return EngineOptions.parse({"model": self.model, **given}, type(self).model_fields)

    def with_options(self, **changes: Any) -> Self:
        """Returns a copy with other engine options, and the same served names."""
        copy = self.model_copy()
        vars(copy)["options"] = replace(self.options, **changes)  # where `cached_property` looks
        return copy

    @property
    def names(self) -> list[str]:
        return list(self.served_model_name) or [self.model]

    @property
    def all_names(self) -> list[str]:
        """Also those of its LoRA adapters."""
        return [*self.names, *(self.options.lora_modules or ())]

    @property
    def min_replicas(self) -> int:
        return self.autoscaling.min_replicas if self.autoscaling else self.replicas or 1

    @property
    def max_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas or 1

    @property
    def max_requests_per_replica(self) -> int:
        """A full batch, plus some in preprocessing. Further requests wait for any free replica."""
        return self.options.max_num_seqs + max(8, self.options.max_num_seqs // 4)

    @property
    def max_requests(self) -> int:
        """The limit on unfinished requests, running or waiting."""
        running = self.max_replicas * self.options.max_num_seqs
        return self.max_num_queued_reqs or running + _QUEUE_DEPTH


class ServerConfig(_ServerKeys, _Section):
    format_version: Literal[1] = 1
    models: Annotated[list[ServedModelConfig], Field(min_length=1), _OneOrMore]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:  # pydantic's message would show the API key
            raise ValueError(f"In the server's settings, {first_error(error)[1]}") from None

    @model_validator(mode="after")
    def _check_distinct_names(self) -> Self:
        for name, count in Counter(
            name for model in self.models for name in model.all_names
        ).items():
            if count > 1:
                raise ValueError(f"two models are named {name!r}: give each a served_model_name.")
        return self


def read_settings(path: str | Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read {path} ({error.strerror}): check the path.") from None
    except yaml.YAMLError as error:  # PyYAML's message quotes the line, which may hold an API key
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise ValueError(f"{path} is not valid YAML{where}: correct it.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold settings, such as `models: [...]`.")
    return settings
