"""What passes between the gateway and a model's replica. All plain data."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foveate.processors.prompts import PromptInput
from foveate.workers.config.outputs import CompletionOutput

GATEWAY = "gateway"  # its deployment's name
RequestId = tuple[str, int]  # its gateway, and a number


@dataclass(frozen=True, slots=True, repr=False)  # prompts stay out of logs
class ReplicaRequest:
    id: RequestId
    prompts: list[PromptInput]
    sampling: dict[str, Any] = field(default_factory=dict)
    stream: bool = False
    wants_token_ids: bool = False
    arrived: float = field(default_factory=time.time)


class PromptUsage(NamedTuple):
    tokens: int
    cached_tokens: int
    image_tokens: int
    detail_reduced: bool
    token_ids: list[int] | None  # if they were asked for, and only the first time


@dataclass(slots=True, repr=False)
class OutputDelta:
    """What is new in a job's answers, whose indices run on from one prompt to the next."""

    outputs: list[CompletionOutput] = field(default_factory=list)
    prompts: dict[int, PromptUsage] = field(default_factory=dict)
    token_bytes: dict[int, bytes] = field(default_factory=dict)  # of the tokens in any logprobs
