"""The server's settings, from a YAML file, flags or Ray Serve's `args`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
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
    field_validator,
    model_validator,
)

from foveate.deploy.protocol.errors import first_error
from foveate.models.errors import suggestion
from foveate.workers.config.options import GIB, EngineOptions

MOST_IMAGES = 64
_QUEUE_DEPTH = 1024
_HTTP_OPTIONS = ("host", "port", "root_path", "ssl_keyfile", "ssl_certfile")

_OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
_Names = Annotated[list[Annotated[str, Field(min_length=1)]], _OneOrMore]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _suggest(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config["extra"] == "forbid":
            for name in given.keys() - cls.model_fields.keys():
                hint = suggestion(name, cls.model_fields)
                if name in _HTTP_OPTIONS:
                    hint = "It is a flag of `foveate serve`, or one of Serve's http_options."
                elif name in (option.name for option in fields(EngineOptions)):
                    hint = "It belongs in an entry of `models`."
                raise ValueError(f"Unknown setting {name!r}. {hint}")
        return given


class Autoscaling(_Section):
    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt
    initial_replicas: NonNegativeInt | None = None
    target_ongoing_requests: PositiveFloat | None = None
    upscale_delay_s: NonNegativeFloat = 30
    downscale_delay_s: NonNegativeFloat = 600

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        initial = self.min_replicas if self.initial_replicas is None else self.initial_replicas
        if not self.min_replicas <= initial <= self.max_replicas:
            raise ValueError("It needs min_replicas <= initial_replicas <= max_replicas.")
        return self


class ModelConfig(_Section):
    """Any other key is an option of the engine."""

    model_config = ConfigDict(extra="allow")

    model: Annotated[str, Field(min_length=1)]
    served_model_name: _Names = []
    replicas: PositiveInt | None = None
    autoscaling: Autoscaling | None = None
    num_cpus: NonNegativeFloat = 1
    resources: dict[str, PositiveFloat] = {}
    max_num_queued_reqs: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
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
            given["limit_mm_per_prompt"] = {"image": MOST_IMAGES, **limits}
        return EngineOptions.parse({"model": self.model, **given}, type(self).model_fields)

    def with_options(self, **changes: Any) -> Self:
        """It keeps its names."""
        copy = self.model_copy()
        vars(copy)["options"] = replace(self.options, **changes)  # where `cached_property` looks
        return copy

    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]

    @property
    def min_replicas(self) -> int:
        return self.autoscaling.min_replicas if self.autoscaling else self.replicas or 1

    @property
    def max_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas or 1

    @property
    def max_requests(self) -> int:
        """Unfinished ones, running or waiting."""
        batches = self.max_replicas * self.options.max_num_seqs
        return self.max_num_queued_reqs or batches + _QUEUE_DEPTH


class ServerConfig(_Section):
    format_version: Literal[1] = 1
    models: Annotated[list[ModelConfig], Field(min_length=1), _OneOrMore]

    api_key: Annotated[_Names, Field(repr=False)] = []
    allowed_origins: _Names = []
    allowed_media_domains: _Names = []
    allowed_media_networks: Annotated[list[IPvAnyNetwork], _OneOrMore] = []
    trust_request_chat_template: bool = False
    trust_request_mm_kwargs: bool = False

    max_request_bytes: PositiveInt = GIB // 8
    max_queued_bytes: PositiveInt = GIB
    max_n: Annotated[int, Field(ge=1, le=1024)] = 128
    media_timeout: PositiveFloat = 10
    start_timeout: PositiveFloat = 600
    shutdown_timeout: NonNegativeFloat = 120

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:  # whose own text would show the API key
            raise ValueError(f"In the server's settings, {first_error(error)[1]}") from None

    @field_validator("allowed_media_domains")
    @classmethod
    def _are_hosts(cls, domains: list[str]) -> list[str]:
        for domain in domains:
            if "/" in domain or "*" in domain or domain.count(":") == 1:
                raise ValueError(f"Write {domain!r} as a bare host, such as images.example.com.")
        return domains

    @model_validator(mode="after")
    def _has_distinct_names(self) -> Self:
        ((name, count),) = Counter(n for one in self.models for n in one.names).most_common(1)
        if count > 1:
            raise ValueError(f"two models are named {name!r}: give each a served_model_name.")
        return self


def read_settings(path: str | Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read {path} ({error.strerror}): check the path.") from None
    except yaml.YAMLError as error:  # its own text quotes the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise ValueError(f"{path} is not valid YAML{where}: correct it.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold settings, such as `models: [...]`.")
    return settings
