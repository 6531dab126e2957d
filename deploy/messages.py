"""The messages between the gateway and a model's replica. All are plain data."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from foveate.processors.prompts import PromptInput
from foveate.workers.outputs import CompletionOutput, PromptLogprobs, RequestOutput

GATEWAY = "gateway"  # the name of the gateway's deployment
# For both processes. While a thread runs Python for a large request, a small one waits this long
# each time that it needs the GIL, which is dozens of times. Python's default is 5 ms.
GIL_SWITCH_SECONDS = 0.0005
REPLICA_LOST = "replica_lost"  # the code of an `ApiError` after which another replica may answer


class RequestId(NamedTuple):
    gateway: str  # the replica id of the gateway that admitted the request
    number: int


@dataclass(slots=True, repr=False)  # prompts stay out of logs
class ReplicaRequest:
    id: RequestId
    prompts: list[PromptInput]
    sampling: dict[str, Any] = field(default_factory=dict)
    stream: bool = False
    return_token_ids: bool = False
    return_previews: bool = False
    arrival_time: float = field(default_factory=time.time)
    lora: str | None = None  # a name in the model's `lora_modules`
    affinity_key: str | None = None  # requests with the same key prefer the same replica


class PromptUsage(NamedTuple):
    tokens: int
    cached_tokens: int
    image_tokens: int
    detail_reduced: bool
    token_ids: list[int] | None  # only if requested, and only in the prompt's first delta
    logprobs: PromptLogprobs | None = None
    tools_ignored: bool = False

    @classmethod
    def of(cls, output: RequestOutput, with_token_ids: bool) -> Self:
        return cls(
            len(output.prompt_token_ids),
            output.num_cached_tokens,
            output.num_image_tokens,
            output.detail_reduced,
            output.prompt_token_ids if with_token_ids else None,
            output.prompt_logprobs,
            output.tools_ignored,
        )


@dataclass(slots=True, repr=False)
class OutputDelta:
    """A request's new tokens. Output `i` of prompt `p` has the index `p * n + i`."""

    outputs: list[CompletionOutput] = field(default_factory=list)
    prompts: dict[int, PromptUsage] = field(default_factory=dict)
    token_bytes: dict[int, bytes] = field(default_factory=dict)  # for every token in the logprobs
    number: int = 0  # counts the deltas of one call of a replica, from a random start
