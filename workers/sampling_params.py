"""How an answer is sampled and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from foveate.models.config import Config
from foveate.models.errors import suggestion
from foveate.workers.checks import flag, real, whole

_LEAST_TEMPERATURE = 0.01  # as in vLLM
_MOST_ANSWERS = 1024
_REPLACED = {"best_of": "Use n.", "max_new_tokens": "Use max_tokens."}


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's names and meanings. Without `max_tokens`, an answer runs to its stop token."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    max_tokens: int | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    skip_special_tokens: bool = True

    def __new__(cls, *_: object, **given: object) -> Self:
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            hint = _REPLACED.get(name) or suggestion(name, known)
            raise TypeError(f"SamplingParams has no {name!r}. {hint}")
        return object.__new__(cls)

    def __post_init__(self) -> None:
        self.n = whole("n", self.n, 1, _MOST_ANSWERS)
        self.temperature = real("temperature", self.temperature, 0)
        if self.temperature:
            self.temperature = max(self.temperature, _LEAST_TEMPERATURE)
        self.top_p = real("top_p", self.top_p, 0, 1, exclusive=True)
        self.top_k = whole("top_k", self.top_k, -1)
        self.min_p = real("min_p", self.min_p, 0, 1)
        self.presence_penalty = real("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = real("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = real(
            "repetition_penalty", self.repetition_penalty, 0, exclusive=True
        )
        if self.seed is not None:
            self.seed = None if self.seed == -1 else whole("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            self.max_tokens = whole("max_tokens", self.max_tokens, 1)
        self.min_tokens = whole("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.logprobs is not None:
            self.logprobs = whole("logprobs", self.logprobs, 0)
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"):
            flag(name, getattr(self, name))
        self.stop = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must hold strings that are not empty, not {self.stop!r}.")
        stop_ids = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [whole("Each of stop_token_ids", number, 0) for number in stop_ids]
        if self.logit_bias is not None:
            self.logit_bias = _checked_bias(self.logit_bias)

    def clone(self) -> Self:
        """A copy, checked again: fields may have been set since."""
        return replace(self)


def default_sampling_params(generation: Config) -> SamplingParams:
    """What a generation_config.json asks for. As in transformers, that is greedy unless it says."""
    sampled = generation.get("do_sample", False)
    return SamplingParams(
        temperature=generation.get("temperature", 1.0) if sampled else 0,
        top_p=generation.get("top_p", 1.0),
        top_k=generation.get("top_k", 0),
        min_p=generation.get("min_p", 0.0),
        repetition_penalty=generation.get("repetition_penalty", 1.0),
        max_tokens=generation.optional("max_new_tokens", int),
    )


def _listed(name: str, values: object) -> list[Any]:
    if values is not None and not isinstance(values, list | tuple | set | frozenset):
        raise ValueError(f"{name} must be a list, not {values!r}.")
    return list(values or ())


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise ValueError(f"logit_bias must be a dict from token id to bias, not {bias!r}.")
    checked = {}
    for key, value in bias.items():
        number = int(key) if isinstance(key, str) and key.isdecimal() else key  # as JSON has it
        checked[whole("A key of logit_bias", number, 0)] = real("logit_bias", value, -100, 100)
    return checked
