"""What the engine gives back, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    """One of a request's `n` answers. In a stream, it holds only what is new."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    outputs: list[CompletionOutput] = field(default_factory=list)
    finished: bool = False
    num_cached_tokens: int = 0
    num_image_tokens: int = 0
    detail_reduced: bool = False
    error: str | None = None


def joined(pieces: list[CompletionOutput]) -> list[CompletionOutput]:
    """One output for each answer that the pieces belong to, in the order of their indices."""
    by_index: dict[int, list[CompletionOutput]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [_join(own) for _, own in sorted(by_index.items())]


def _join(pieces: list[CompletionOutput]) -> CompletionOutput:
    scored = [piece for piece in pieces if piece.logprobs is not None]
    return CompletionOutput(
        index=pieces[0].index,
        text="".join(piece.text for piece in pieces),
        token_ids=[number for piece in pieces for number in piece.token_ids],
        cumulative_logprob=scored[-1].cumulative_logprob if scored else None,
        logprobs=[entry for piece in scored for entry in piece.logprobs or ()] if scored else None,
        finish_reason=pieces[-1].finish_reason,
        stop_reason=pieces[-1].stop_reason,
    )
