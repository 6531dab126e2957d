"""Settings of speculative decoding: the engine's `speculative_config`, and a `prediction`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from foveate.workers.config.checks import check_int, check_keys, invalid

MAX_DRAFT_CHARACTERS = 2**18
# A step with drafts may always sample this many rows, even if `max_num_seqs` is lower.
VERIFY_ROWS = 32
_LONGEST_NGRAM = 64
_KEYS = ("method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeculativeConfig:
    max_draft_tokens: int = 17  # with the last token, three of the CPU's tiles of 6 rows
    ngram: bool = False  # whether every request drafts from its prompt and its answer
    min_ngram: int = 1
    max_ngram: int = 8

    @classmethod
    def parse(cls, given: object) -> Self:
        """Takes vLLM's keys."""
        default = cls()
        if given is None:
            return default
        if not isinstance(given, Mapping):
            raise invalid("speculative_config", "a dict like {'method': 'ngram'}", given)
        values = check_keys("speculative_config", given, _KEYS)
        methods = [values[key] for key in ("method", "model") if key in values]
        if any(method not in ("ngram", "[ngram]") for method in methods):
            raise ValueError("Foveate has no draft models: give speculative_config method='ngram'.")
        if not methods and values.keys() & {"prompt_lookup_min", "prompt_lookup_max"}:
            raise ValueError("prompt_lookup_min and _max apply to n-grams: add method='ngram'.")

        def number(key: str, otherwise: int, lowest: int, highest: int) -> int:
            return check_int(key, values.get(key, otherwise), lowest, highest)

        shortest = number("prompt_lookup_min", default.min_ngram, 1, _LONGEST_NGRAM)
        longest = max(shortest, default.max_ngram)
        return cls(
            max_draft_tokens=number("num_speculative_tokens", default.max_draft_tokens, 0, 1024),
            ngram=bool(methods),
            min_ngram=shortest,
            max_ngram=number("prompt_lookup_max", longest, shortest, _LONGEST_NGRAM),
        )


def check_speculative_config(name: str, value: Any) -> dict[str, Any]:
    SpeculativeConfig.parse(value)
    return dict(value)


def check_prediction(name: str, value: object) -> str:
    """Takes text, or OpenAI's form of it."""
    text = value
    if isinstance(value, Mapping) and value.keys() == {"type", "content"}:
        text = _joined(value["content"]) if value["type"] == "content" else None
    if not isinstance(text, str):
        raise ValueError(
            f"{name} must be a string, or {{'type': 'content', 'content': ...}} with a string or "
            "a list of text parts."
        )
    if len(text) > MAX_DRAFT_CHARACTERS:
        raise ValueError(
            f"{name} has {len(text):,} characters, over the limit of {MAX_DRAFT_CHARACTERS:,}: "
            "shorten it."
        )
    return text


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                return None
    return "".join(texts)
