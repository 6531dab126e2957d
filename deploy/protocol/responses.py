"""From a replica's updates to OpenAI's responses, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any

from foveate.deploy.messages import OutputDelta, PromptUsage
from foveate.deploy.protocol.requests import CompletionRequest, Sampling, StreamOptions
from foveate.processors.layout import PromptSize
from foveate.workers.config.outputs import CompletionOutput, Logprob

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in, since JSON has no infinity


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, request: Sampling, model: str) -> None:
        self._request, self._options = request, request.stream_options or StreamOptions()
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._prompts: dict[int, PromptUsage] = {}
        self._token_bytes: dict[int, bytes] = {}
        self._generated: Counter[int] = Counter()  # tokens, by answer

    def whole(self, update: OutputDelta) -> Json:
        self._take(update)
        choices = [self._choice(piece) for piece in update.outputs]
        return self._body(self.whole_kind, choices) | {"usage": self._usage()}

    def chunks(self, update: OutputDelta) -> Iterator[Json]:
        self._take(update)
        for piece in update.outputs:
            chunk = self._body(self.chunk_kind, [self._choice(piece)])
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            elif self._options.include_usage:
                chunk["usage"] = None
            yield chunk

    def last_chunks(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._body(self.chunk_kind, []) | {"usage": self._usage()}

    @abstractmethod
    def _content(self, piece: CompletionOutput, is_first: bool) -> Json: ...

    def _take(self, update: OutputDelta) -> None:
        self._prompts |= update.prompts
        self._token_bytes = update.token_bytes

    def _body(self, kind: str, choices: list[Json]) -> Json:
        reduced = any(prompt.detail_reduced for prompt in self._prompts.values())
        return self._head | {"object": kind, "choices": choices, "detail_reduced": reduced}

    def _choice(self, piece: CompletionOutput) -> Json:
        choice = {
            "index": piece.index,
            **self._content(piece, piece.index not in self._generated),
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }
        self._generated[piece.index] += len(piece.token_ids)
        return choice | ({"token_ids": piece.token_ids} if self._request.return_token_ids else {})

    def _usage(self) -> Json:
        prompts, generated = self._prompts.values(), self._generated.total()
        given = sum(prompt.tokens for prompt in prompts)
        return {
            "prompt_tokens": given,
            "completion_tokens": generated,
            "total_tokens": given + generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(prompt.cached_tokens for prompt in prompts),
                "image_tokens": sum(prompt.image_tokens for prompt in prompts),
            },
        }

    def _best(self, step: dict[int, Logprob]) -> list[int]:
        ranked = sorted(step, key=lambda token_id: step[token_id].rank)
        return ranked[: self._request.top_count]


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _body(self, kind: str, choices: list[Json]) -> Json:
        token_ids = self._prompts[0].token_ids if choices else None
        return super()._body(kind, choices) | ({"prompt_token_ids": token_ids} if token_ids else {})

    def _content(self, piece: CompletionOutput, is_first: bool) -> Json:
        message = {"role": "assistant", "refusal": None} if is_first else {}
        key = "delta" if self._request.stream else "message"
        return {key: message | {"content": piece.text}, "logprobs": self._logprobs(piece)}

    def _logprobs(self, piece: CompletionOutput) -> Json | None:
        if piece.logprobs is None:
            return None
        content = [
            self._entry(chosen, step)
            | {"top_logprobs": [self._entry(other, step) for other in self._best(step)]}
            for chosen, step in zip(piece.token_ids, piece.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, step: dict[int, Logprob]) -> Json:
        own, spelling = step[token_id], list(self._token_bytes[token_id])
        return {"token": own.decoded_token, "logprob": _finite(own), "bytes": spelling}


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__(request, model)
        self._echoed = request.prompt if request.echo else None
        self._offsets: Counter[int] = Counter()  # characters, by answer

    def _content(self, piece: CompletionOutput, is_first: bool) -> Json:
        number = piece.index // self._request.n
        start = self._echoed[number] if self._echoed and is_first else ""
        content = {"text": start + piece.text, "logprobs": self._logprobs(piece)}
        token_ids = self._prompts[number].token_ids
        return content | ({"prompt_token_ids": token_ids} if token_ids else {})

    def _logprobs(self, piece: CompletionOutput) -> Json | None:
        if piece.logprobs is None:
            return None
        steps = list(zip(piece.token_ids, piece.logprobs, strict=True))
        tokens, offsets = [step[chosen].decoded_token for chosen, step in steps], []
        for token in tokens:
            offsets.append(self._offsets[piece.index])
            self._offsets[piece.index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [_finite(step[chosen]) for chosen, step in steps],
            "top_logprobs": [
                {step[n].decoded_token: _finite(step[n]) for n in (*self._best(step), chosen)}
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
    }


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST_LOGPROB)
