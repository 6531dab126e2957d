"""Derives the commands' flags from the declared options: `max_num_seqs` gives `--max-num-seqs`."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from foveate.deploy.settings import HttpSettings, ReplicaSettings, ServerSettings
from foveate.workers.config.declaration import Option, declared_options
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.config.vllm_options import VLLM_OPTIONS

Values = dict[str, Any]

# A command's parameter of type `Values` stands for the flags of the group that it names.
_GROUPS = {
    "engine": declared_options(EngineOptions),
    "source": declared_options(EngineOptions),  # its name in commands that only resolve files
    "sampling": declared_options(SamplingParams),
    "http": declared_options(HttpSettings),
    "server": declared_options(ServerSettings),
    "replicas": declared_options(ReplicaSettings),
    # Hidden flags, so that vLLM's command lines carry over.
    "vllm": (
        *(
            Option(name=name, annotation=option.flag_type, aliases=option.aliases)
            for name, option in VLLM_OPTIONS.items()
            if option.flag_type
        ),
        Option(name="model", annotation=str),  # in place of the argument
        Option(name="enable_prompt_tokens_details", annotation=bool),  # always on
        Option(name="tokenizer", annotation=str),  # refused as an unknown engine option
    ),
}


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each group parameter by flags. The command gets a dict of those that were given."""
    parameters = inspect.signature(command).parameters
    name = "batch" if command.__name__ == "convert" else command.__name__  # it runs a batch job
    groups = {
        group: [one for one in options if name in one.commands and not _is_own(one, parameters)]
        for group, options in _GROUPS.items()
        if group in parameters and parameters[group].annotation is Values
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for group, options in groups.items():
            values[group] = {
                option.name: _parse_json(option.name, value) if _is_json(option) else value
                for option in options
                if (value := values.pop(option.name)) is not None
            }
        command(**values)

    expanded = [parameter for name, parameter in parameters.items() if name not in groups]
    expanded += [_parameter(option, group) for group in groups for option in groups[group]]
    run.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return run


def _is_own(option: Option, parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Whether the command declares this flag itself, for another default."""
    own = parameters.get(option.name)
    return own is not None and own.kind is own.KEYWORD_ONLY and own.annotation is not Values


def _parameter(option: Option, group: str) -> inspect.Parameter:
    spellings = (flag_name(option.name), *option.aliases) if option.aliases else ()
    flag = typer.Option(
        *spellings,
        help=option.help,
        hidden=not option.help,
        rich_help_panel="HTTP" if group == "http" else group.title(),
        metavar="JSON" if _is_json(option) else None,
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default if option.flag_has_default else None,
        annotation=Annotated[(option.flag_type or _flag_type(option)) | None, flag],
    )


def _flag_type(option: Option) -> Any:
    if option.kind is Sequence:
        return list[int] if option.annotation == Sequence[int] else list[str]
    return option.kind if option.kind in (bool, int, float) else str


def _is_json(option: Option) -> bool:
    return option.kind is Mapping and option.flag_type is None


def _parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(
            f"{flag_name(name)} must be JSON, such as '{{\"key\": 1}}' ({error})."
        ) from None
