"""Sampling parameters: how an answer is sampled and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

from foveate.models.errors import suggestion
from foveate.workers.config.checks import check_float, check_int, check_list, invalid, unchecked
from foveate.workers.config.declaration import check_options, declared_options, option
from foveate.workers.config.repetition import RepetitionDetectionParams, check_repetition_detection
from foveate.workers.config.speculative import check_prediction
from foveate.workers.config.structured_outputs import StructuredOutputsParams

_MAX_LOGIT_SCALE = 1000  # a larger factor makes logits overflow
_REPLACED = {
    "best_of": "Use n.",
    "guided_decoding": "Use structured_outputs.",
    "max_new_tokens": "Use max_tokens.",
}


class RequestOutputKind(Enum):
    """What `AsyncLLM.generate` yields: all so far, only what is new, or only the last output."""

    CUMULATIVE = "cumulative"
    DELTA = "delta"
    FINAL_ONLY = "final_only"


def _check_output_kind(name: str, value: object) -> str:
    """The kind's value is kept, since a batch job records its parameters as JSON."""
    for kind in RequestOutputKind:
        if value in (kind, kind.value):
            return kind.value
    raise invalid(name, "a RequestOutputKind", value)


def _check_seed(name: str, value: object) -> int | None:
    return None if value == -1 else check_int(name, value, -(2**63), 2**64 - 1)


def _check_stop(name: str, value: object) -> list[str]:
    return check_list(name, [value] if isinstance(value, str) else value, str)


def _check_logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise invalid(name, "a dict from token id to bias", value)
    checked = {}
    for key, bias in value.items():
        token_id = int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys
        checked[check_int(f"A key of {name}", token_id, 0)] = check_float(name, bias, -100, 100)
    return checked


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's names and meanings. Without `max_tokens`, an answer runs to its stop token."""

    n: int = option(1, "Outputs per prompt.", min=1, max=1024, commands=(), enables_sampling=True)
    temperature: float = option(
        1.0,
        "0 is greedy, which is the default of most checkpoints.",
        min=0,
        max=_MAX_LOGIT_SCALE,
        http_limits={"ge": 0, "le": 2},  # OpenAI's range
    )
    top_p: float = option(
        1.0,
        "Sample from the most likely tokens whose probabilities add up to this.",
        enables_sampling=True,
        in_generation_config=True,
        min=0,
        min_open=True,
        max=1,
        http_limits={"ge": 0, "le": 1},  # OpenAI's range
    )
    top_k: int = option(
        0,
        "Sample from this many of the most likely tokens.",
        min=-1,
        enables_sampling=True,
        in_generation_config=True,
    )
    min_p: float = option(
        0.0,
        "Drop tokens below this fraction of the highest probability.",
        min=0,
        max=1,
        enables_sampling=True,
        in_generation_config=True,
    )
    presence_penalty: float = option(
        0.0, "Penalize tokens that are already in the output.", min=-2, max=2
    )
    frequency_penalty: float = option(
        0.0, "Penalize tokens by their count in the output.", min=-2, max=2
    )
    repetition_penalty: float = option(
        1.0,
        "Above 1, penalize tokens that are in the prompt or the output.",
        in_generation_config=True,
        min=1 / _MAX_LOGIT_SCALE,
        max=_MAX_LOGIT_SCALE,
    )
    seed: int | None = option(
        None, "The seed for sampling.", check=_check_seed, enables_sampling=True
    )
    # The server limits the length of each list, because each item costs time at every token.
    stop: str | Sequence[str] | None = option(
        None,
        "End before this text. May be repeated.",
        check=_check_stop,
        http_limits={"max_length": 128},
    )
    stop_token_ids: Sequence[int] | None = option(
        None, "End at this token. May be repeated.", http_limits={"max_length": 128}
    )
    include_stop_str_in_output: bool = option(
        False, "Include the stop string in the text.", commands=()
    )
    min_tokens: int = option(0, "The minimum number of output tokens.", min=0)
    max_tokens: int | None = option(
        None, "The maximum number of output tokens. By default, the context is the limit.", min=1
    )
    ignore_eos: bool = option(False, "Continue past the model's stop token.")
    logprobs: int | None = option(
        None,
        "Return the logprobs of each chosen token and of this many most likely tokens.",
        min=0,
        commands=(),
        http=False,  # its form differs between OpenAI's two endpoints
    )
    prompt_logprobs: int | None = option(
        None,
        "Return the logprobs of each prompt token and of this many most likely tokens.",
        min=0,
        commands=(),
    )
    logit_bias: Mapping[int, float] | None = option(
        None,
        "What to add to the logits, by token id.",
        check=_check_logit_bias,
        http_limits={"max_length": 1024},
    )
    skip_special_tokens: bool = option(
        True, "Leave control tokens, such as the end of a turn, out of the text. Markup stays."
    )
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = option(
        None,
        'Structured output, such as {"choice": ["yes", "no"]}.',
        check=lambda _, value: StructuredOutputsParams.parse(value),
    )
    response_format: Mapping[str, Any] | None = option(
        None,
        "Structured output, in the syntax of OpenAI's response_format.",
        check=unchecked,  # `_check_constraints` parses it
    )
    allowed_token_ids: Sequence[int] | None = option(
        None, "The only tokens to sample from.", commands=(), http_limits={"max_length": 2**16}
    )
    bad_words: Sequence[str] | None = option(
        None, "Words that the output may not contain.", commands=(), http_limits={"max_length": 128}
    )
    repetition_detection: RepetitionDetectionParams | bool | Mapping[str, Any] | None = option(
        None,
        'End an answer that loops: true, or as {"max_pattern_size": 20, "min_count": 5}.',
        check=check_repetition_detection,
        http=False,  # it has two JSON types
    )
    prediction: Mapping[str, Any] | str | None = option(
        None,
        "Text that the answer will probably contain. It changes only the speed.",
        check=check_prediction,
        commands=("ask",),
        http=False,  # it has two JSON types
    )
    output_kind: RequestOutputKind | str = option(
        "cumulative",
        "What AsyncLLM.generate yields.",
        check=_check_output_kind,
        commands=(),
        http=False,
    )

    def __new__(cls, *_: object, **given: object) -> Self:
        for name in given.keys() - cls.__dataclass_fields__.keys():
            hint = _REPLACED.get(name) or suggestion(name, cls.__dataclass_fields__)
            raise TypeError(f"SamplingParams has no {name!r}. {hint}")
        return object.__new__(cls)

    def __post_init__(self) -> None:
        check_options(self)
        check_int("min_tokens", self.min_tokens, 0, self.max_tokens)
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self._check_constraints()

    @property
    def structure(self) -> StructuredOutputsParams | None:
        """The structured output that `structured_outputs` or `response_format` asks for."""
        if self.structured_outputs is not None:
            return StructuredOutputsParams.parse(self.structured_outputs)
        return StructuredOutputsParams.for_response_format(self.response_format)

    def _check_constraints(self) -> None:
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids is empty: give some, or leave it out.")
        constraints = {
            "structured_outputs": self.structured_outputs,
            "allowed_token_ids": self.allowed_token_ids,
            "bad_words": self.bad_words,
            "response_format": StructuredOutputsParams.for_response_format(self.response_format),
        }
        given = [name for name, constraint in constraints.items() if constraint]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} may contradict each other: give only one.")
        if self.ignore_eos and self.structure:
            raise ValueError("ignore_eos cannot be used with structured output: leave it out.")

    def clone(self) -> Self:
        """Returns a copy. It is checked again, because fields may have been set since."""
        return replace(self)


def with_overrides(defaults: SamplingParams, given: Mapping[str, Any]) -> SamplingParams:
    """Where the defaults are greedy, a parameter that only affects sampling turns sampling on."""
    max_tokens = given.get("max_tokens")
    if isinstance(max_tokens, int) and 0 < max_tokens < defaults.min_tokens:
        given = {"min_tokens": max_tokens, **given}  # the checkpoint's minimum gives way
    params = replace(defaults, **given)
    wants_sampling = any(
        getattr(params, entry.name) not in (entry.default, -1)
        for entry in declared_options(SamplingParams)
        if entry.enables_sampling and entry.name in given
    )
    if wants_sampling and not params.temperature and "temperature" not in given:
        params.temperature = SamplingParams().temperature
    return params
