"""Builds the replies of chat and text completions, whole or in chunks, and of `/tokenize`."""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from foveate.deploy.messages import OutputDelta, PromptUsage
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.requests import ChatRequest, CompletionRequest, Sampling, StreamOptions
from foveate.processors.layout import PromptSize
from foveate.workers.outputs import CompletionOutput, Logprob, ToolCall

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # OpenAI's value for -inf, which JSON lacks


class Reply(ABC):
    """Builds the response to one request."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, request: Sampling, model: str) -> None:
        self._request = request
        self._options = request.stream_options or StreamOptions()
        self._common_fields = {
            "id": f"{self.id_prefix}-{request.request_id or uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompts: dict[int, PromptUsage] = {}
        self._prompt_logprobs: dict[int, Json] = {}  # built once for a prompt's `n` answers
        self._token_bytes: dict[int, bytes] = {}
        self._generated: Counter[int] = Counter()  # tokens, by answer
        self._accepted = 0  # tokens of the prediction, in all finished answers
        self._rejected = 0
        self._reasoning_tokens = 0

    def whole(self, delta: OutputDelta) -> Json:
        self._record(delta)
        choices = [self._choice(output) for output in delta.outputs]
        return self._body(self.response_object, choices) | {"usage": self.usage()}

    def chunks(self, delta: OutputDelta) -> Iterator[Json]:
        self._record(delta)
        for output in delta.outputs:
            chunk = self._body(self.chunk_object, [self._choice(output)])
            if self._options.continuous_usage_stats:
                chunk["usage"] = self.usage()
            elif self._options.include_usage:
                chunk["usage"] = None
            yield chunk

    def last_chunks(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._body(self.chunk_object, []) | {"usage": self.usage()}

    def error_chunk(self, error: ApiError) -> Json:
        return error.body

    @abstractmethod
    def _content(self, output: CompletionOutput, is_first: bool) -> Json: ...

    def _record(self, delta: OutputDelta) -> None:
        self._prompts |= delta.prompts
        self._prompt_logprobs |= {n: _prompt_logprobs(one) for n, one in delta.prompts.items()}
        self._token_bytes = delta.token_bytes

    def _body(self, kind: str, choices: list[Json]) -> Json:
        reduced = any(prompt.detail_reduced for prompt in self._prompts.values())
        return self._common_fields | {"object": kind, "choices": choices, "detail_reduced": reduced}

    def _choice(self, output: CompletionOutput) -> Json:
        choice = {
            "index": output.index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **self._content(output, output.index not in self._generated),
        }
        self._generated[output.index] += len(output.token_ids)
        self._reasoning_tokens += output.num_reasoning_tokens
        if output.finished():
            self._accepted += output.accepted_prediction_tokens or 0
            self._rejected += output.rejected_prediction_tokens or 0
        return choice | ({"token_ids": output.token_ids} if self._request.return_token_ids else {})

    def usage(self) -> Json:
        prompts = self._prompts.values()
        generated = self._generated.total()
        prompt_tokens = sum(prompt.tokens for prompt in prompts)
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(prompt.cached_tokens for prompt in prompts),
                "image_tokens": sum(prompt.image_tokens for prompt in prompts),
            },
        }
        details = {"reasoning_tokens": self._reasoning_tokens} if self._reasoning_tokens else {}
        if self._request.prediction is not None:
            details["accepted_prediction_tokens"] = self._accepted
            details["rejected_prediction_tokens"] = self._rejected
        return usage | ({"completion_tokens_details": details} if details else {})

    def _top_token_ids(self, step: dict[int, Logprob]) -> list[int]:
        ranked = sorted(step, key=lambda token_id: step[token_id].rank)
        return ranked[: self._request.num_top_logprobs]


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: str) -> None:
        super().__init__(request, model)
        self._includes_reasoning = request.include_reasoning
        self._with_calls: set[int] = set()  # answers

    def chunks(self, delta: OutputDelta) -> Iterator[Json]:
        """Clients read a role with no text as no token, so such a token gets its own chunk."""
        outputs = []
        for output in delta.outputs:
            if output.index not in self._generated and not output.text:
                logprobs: Any = None if output.logprobs is None else []
                outputs.append(
                    replace(
                        output,
                        token_ids=[],
                        reasoning=None,
                        tool_calls=[],
                        num_reasoning_tokens=0,
                        logprobs=logprobs,
                        finish_reason=None,
                        stop_reason=None,
                    )
                )
            outputs.append(output)
        return super().chunks(replace(delta, outputs=outputs))

    def _body(self, kind: str, choices: list[Json]) -> Json:
        prompt = self._prompts[0]
        body = super()._body(kind, choices) | self._prompt_logprobs[0]
        if prompt.tools_ignored:
            body["tools_ignored"] = True
        if choices and prompt.token_ids:
            body["prompt_token_ids"] = prompt.token_ids
        return body

    def _content(self, output: CompletionOutput, is_first: bool) -> Json:
        stream = self._request.stream
        message: Json = {"role": "assistant", "refusal": None} if is_first else {}
        message["content"] = output.text
        if output.reasoning and self._includes_reasoning:
            message["reasoning"] = output.reasoning
        if output.tool_calls:
            self._with_calls.add(output.index)
            message["content"] = output.text or None
            message["tool_calls"] = [_tool_call(call, stream) for call in output.tool_calls]
        content: Json = {
            "delta" if stream else "message": message,
            "logprobs": self._logprobs(output),
        }
        if output.finish_reason == "stop" and output.index in self._with_calls:
            content["finish_reason"] = "tool_calls"
        return content

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        content = [
            self._entry(chosen, step)
            | {"top_logprobs": [self._entry(other, step) for other in self._top_token_ids(step)]}
            for chosen, step in zip(output.token_ids, output.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, step: dict[int, Logprob]) -> Json:
        return {
            "token": step[token_id].decoded_token,
            "logprob": _finite(step[token_id]),
            "bytes": list(self._token_bytes[token_id]),
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__(request, model)
        self._echoed = request.prompt if request.echo else None
        self._offsets: Counter[int] = Counter()  # characters, by answer

    def _content(self, output: CompletionOutput, is_first: bool) -> Json:
        prompt_index = output.index // self._request.n
        echo = self._echoed[prompt_index] if self._echoed and is_first else ""
        content = {"text": echo + output.text, "logprobs": self._logprobs(output)}
        content |= self._prompt_logprobs[prompt_index]
        token_ids = self._prompts[prompt_index].token_ids
        return content | ({"prompt_token_ids": token_ids} if token_ids else {})

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        steps = list(zip(output.token_ids, output.logprobs, strict=True))
        tokens = [step[chosen].decoded_token for chosen, step in steps]
        offsets = list(itertools.accumulate(map(len, tokens), initial=self._offsets[output.index]))
        self._offsets[output.index] = offsets.pop()  # where the next token will start
        return {
            "tokens": tokens,
            "token_logprobs": [_finite(step[chosen]) for chosen, step in steps],
            "top_logprobs": [
                {
                    step[token_id].decoded_token: _finite(step[token_id])
                    for token_id in (*self._top_token_ids(step), chosen)
                }
                for chosen, step in steps
            ],
            "text_offset": offsets,
        }


def token_count(size: PromptSize, max_model_len: int) -> Json:
    return {
        "count": len(size.token_ids),
        "max_model_len": max_model_len,
        "tokens": size.token_ids,
        "image_tokens": size.image_tokens,
        "detail_reduced": size.detail_reduced,
        "images": [
            image._asdict() | {"grids": [grid._asdict() for grid in image.grids]}
            for image in size.images
        ],
        **({"videos": [video._asdict() for video in size.videos]} if size.videos else {}),
        **({} if size.previews is None else {"previews": size.previews}),
    }


def _tool_call(call: ToolCall, is_delta: bool) -> Json:
    """Only the first piece of a streamed call has its id and name."""
    place = {"index": call.index} if is_delta else {}
    if not call.id:
        return place | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return place | {"id": call.id, "type": "function", "function": function}


def _prompt_logprobs(prompt: PromptUsage) -> Json:
    if prompt.logprobs is None:
        return {}
    steps = [
        None if step is None else {str(n): _logprob(entry) for n, entry in step.items()}
        for step in prompt.logprobs
    ]
    return {"prompt_logprobs": steps}


def _logprob(entry: Logprob) -> Json:
    return {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST_LOGPROB)
