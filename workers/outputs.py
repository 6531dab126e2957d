"""The engine's output types, with vLLM's names."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[int, Logprob] | None]  # by token; the first has none


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, only a call's first piece has its id and name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


def join_tool_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        replace(own[0], arguments="".join(piece.arguments for piece in own))
        for own in by_index.values()
    ]


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    """One of a request's `n` answers. In a stream, it holds only the new tokens."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    # Of a chat. Neither is part of `text`, and `token_ids` has the tokens of all three.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    # Set when an answer with a `prediction` finishes: its tokens in the answer, and the others.
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: PromptLogprobs | None = None
    outputs: list[CompletionOutput] = field(default_factory=list)
    finished: bool = False
    num_cached_tokens: int = 0
    num_image_tokens: int = 0
    detail_reduced: bool = False
    tools_ignored: bool = False  # they were only offered, and the chat template has none
    error: str | None = None
