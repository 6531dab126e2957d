"""Declares an option once, as a dataclass field with a default, help text and a range:

    max_num_seqs: int = option(256, "The most answers in progress.", min=1)

These derive from the declaration:

- the check of the value, in `check_options`;
- the flag, in `foveate.cli.flags`;
- the config file's key, in `foveate.deploy.config`;
- a sampling parameter's HTTP field, in `foveate.deploy.protocol.requests`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from foveate.workers.config.checks import (
    check_choice,
    check_float,
    check_int,
    check_list,
    check_type,
)


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    annotation: Any  # the field's type; of a union, the last member other than None
    default: Any = None
    help: str = ""  # a flag without help is hidden

    # The other fields are the keywords of `option`.
    min: float = 0
    max: float | None = None
    min_open: bool = False  # excludes `min` itself, for a float
    # Replaces the check of type and range. Takes the name and the value, and returns the value.
    check: Callable[[str, Any], Any] | None = None
    secret: bool = False  # keeps the value out of `repr`

    commands: tuple[str, ...] = ("ask", "batch", "serve", "plan")  # the commands with the flag
    aliases: tuple[str, ...] = ()  # other spellings of the flag
    flag_type: type | None = None  # where the flag's type is not the field's
    flag_has_default: bool = False  # otherwise a flag that is not given has no value

    # Only for sampling parameters.
    enables_sampling: bool = False  # setting it replaces a greedy default temperature
    in_generation_config: bool = False  # generation_config.json may give its default
    http: bool = True  # whether a sampling parameter is a request field
    http_limits: Mapping[str, Any] = field(default_factory=dict)  # keywords of pydantic's Field

    @cached_property
    def kind(self) -> Any:
        """One of bool, int, float, str, Literal, Sequence and Mapping."""
        return get_origin(self.annotation) or self.annotation

    def validate(self, value: object) -> object:
        if self.check:
            return self.check(self.name, value)
        if self.kind is int:
            return check_int(self.name, value, self.min, self.max)
        if self.kind is float:
            return check_float(self.name, value, self.min, self.max, self.min_open)
        if self.kind is Literal:
            return check_choice(self.name, value, get_args(self.annotation))
        if self.kind is Sequence:
            return check_list(self.name, value, *get_args(self.annotation))
        return check_type(self.name, value, self.kind)


def option(default: Any, help: str = "", **details: Any) -> Any:
    """Returns the dataclass field that declares an option. `Option` lists the details."""
    return field(
        default=default, repr=not details.get("secret"), metadata={"help": help, **details}
    )


@cache
def declared_options(cls: type) -> tuple[Option, ...]:
    return tuple(
        Option(
            name=entry.name,
            annotation=_main_type(entry.type),
            default=entry.default,
            **entry.metadata,
        )
        for entry in fields(cls)
        if "help" in entry.metadata
    )


def check_options(instance: object) -> None:
    """Checks and normalizes each option that is not at its default. Call from `__post_init__`."""
    cls: type = type(instance)
    for declared in declared_options(cls):
        value = getattr(instance, declared.name)
        if value is not declared.default:
            object.__setattr__(instance, declared.name, declared.validate(value))  # may be frozen


def _main_type(annotation: Any) -> Any:
    is_union = get_origin(annotation) in (Union, UnionType)
    members = get_args(annotation) if is_union else [annotation]
    return [member for member in members if member is not NoneType][-1]
