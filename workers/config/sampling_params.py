"""How an answer is sampled and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from foveate.models.errors import suggestion
from foveate.models.loading.config import Config
from foveate.workers.config.checks import check_bool, check_float, check_int
from foveate.workers.config.structured_outputs import StructuredOutputsParams

_LEAST_TEMPERATURE = 0.01  # as in vLLM
_MOST_ANSWERS = 1024
_WIDEST_FACTOR = 1000  # beyond it, scaled logits overflow
_REPLACED = {
    "best_of": "Use n.",
    "guided_decoding": "Use structured_outputs.",
    "max_new_tokens": "Use max_tokens.",
}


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
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    response_format: Mapping[str, Any] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None

    def __new__(cls, *_: object, **given: object) -> Self:
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            hint = _REPLACED.get(name) or suggestion(name, known)
            raise TypeError(f"SamplingParams has no {name!r}. {hint}")
        return object.__new__(cls)

    def __post_init__(self) -> None:
        self.n = check_int("n", self.n, 1, _MOST_ANSWERS)
        self.temperature = check_float("temperature", self.temperature, 0, _WIDEST_FACTOR)
        if self.temperature:
            self.temperature = max(self.temperature, _LEAST_TEMPERATURE)
        self.top_p = check_float("top_p", self.top_p, 0, 1, exclusive=True)
        self.top_k = check_int("top_k", self.top_k, -1)
        self.min_p = check_float("min_p", self.min_p, 0, 1)
        self.presence_penalty = check_float("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check_float("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = check_float(
            "repetition_penalty", self.repetition_penalty, 1 / _WIDEST_FACTOR, _WIDEST_FACTOR
        )
        if self.seed is not None:
            self.seed = (
                None if self.seed == -1 else check_int("seed", self.seed, -(2**63), 2**64 - 1)
            )
        if self.max_tokens is not None:
            self.max_tokens = check_int("max_tokens", self.max_tokens, 1)
        self.min_tokens = check_int("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.logprobs is not None:
            self.logprobs = check_int("logprobs", self.logprobs, 0)
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"):
            check_bool(name, getattr(self, name))
        self.stop = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        _check_strings("stop", self.stop)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.logit_bias is not None:
            self.logit_bias = _checked_bias(self.logit_bias)
        self._check_constraints()

    @property
    def structure(self) -> StructuredOutputsParams | None:
        """The form of the answer, whichever of the two fields states it."""
        if self.structured_outputs is not None:
            return StructuredOutputsParams.parse(self.structured_outputs)
        if self.response_format is not None:
            return StructuredOutputsParams.for_response_format(self.response_format)
        return None

    def _check_constraints(self) -> None:
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.parse(self.structured_outputs)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise ValueError("allowed_token_ids is empty: give some, or leave it out.")
        if self.bad_words is not None:
            self.bad_words = _listed("bad_words", self.bad_words)
            _check_strings("bad_words", self.bad_words)
        names = ("structured_outputs", "allowed_token_ids", "bad_words")
        given = [name for name in names if getattr(self, name)]
        stated = self.response_format
        if stated is not None and StructuredOutputsParams.for_response_format(stated):
            given.append("response_format")
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} may contradict each other: give only one.")
        if self.ignore_eos and self.structure:
            raise ValueError("A structured answer ends with its form: leave out ignore_eos.")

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


def with_overrides(defaults: SamplingParams, given: Mapping[str, Any]) -> SamplingParams:
    """A field that only sampling reads turns it on, where the defaults are greedy."""
    params, plain = replace(defaults, **given), SamplingParams()
    names = given.keys() & {"n", "seed", "top_p", "top_k", "min_p"}
    asked = any(getattr(params, name) not in (getattr(plain, name), -1) for name in names)
    if asked and not params.temperature and "temperature" not in given:
        params.temperature = plain.temperature
    return params


def _token_ids(name: str, values: object) -> list[int]:
    return [check_int(f"Each of {name}", number, 0) for number in _listed(name, values)]


def _check_strings(name: str, values: Sequence[object]) -> None:
    if not all(isinstance(text, str) and text for text in values):
        raise ValueError(f"{name} must hold strings that are not empty, not {values!r}.")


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
        checked[check_int("A key of logit_bias", number, 0)] = check_float(
            "logit_bias", value, -100, 100
        )
    return checked
