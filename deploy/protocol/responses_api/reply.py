"""Builds the response and the stream events of `/v1/responses` from a chat's chunks."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from foveate.deploy.messages import OutputDelta
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.replies import ChatReply, Json
from foveate.deploy.protocol.responses_api.request import ResponsesRequest

_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "tool_choice"}


class _Kind(NamedTuple):
    """A type of output item."""

    type: str
    id_prefix: str
    text_type: str  # names the events that carry its text


_REASONING = _Kind("reasoning", "rs", "reasoning_text")
_MESSAGE = _Kind("message", "msg", "output_text")
_CALL = _Kind("function_call", "fc", "function_call_arguments")


class ResponsesReply:
    """Has the methods of `Reply`. One item is open at a time."""

    def __init__(self, request: ResponsesRequest, model: str) -> None:
        options = {"stream": True, "stream_options": None}
        self._chat = ChatReply(request.resolved.model_copy(update=options), model)
        self._common_fields = request.model_dump(include=_ECHOED) | {
            "id": f"resp_{request.request_id or uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "parallel_tool_calls": request.parallel_tool_calls,
            "store": False,
            "text": {"format": request.text.format},
            "tools": [{"parameters": None, "strict": None} | tool for tool in request.tools],
        }
        self._numbers = itertools.count()
        self._has_started = False
        self._is_complete = True
        self._items: list[Json] = []  # those that are done
        self._kind: _Kind | None = None  # of the open item
        self._item: Json = {}
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._held_logprobs: list[Json] = []  # of tokens that came before the message's first text

    def whole(self, delta: OutputDelta) -> Json:
        *_, last = *self.chunks(delta), *self.last_chunks()
        return dict(last["response"])

    def chunks(self, delta: OutputDelta) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            for name in ("created", "in_progress"):
                yield self._event(name, response=self._response("in_progress"))
        (output,) = delta.outputs
        for chunk in self._chat.chunks(delta):
            (choice,) = chunk["choices"]
            new = choice["delta"]
            for flag in chunk.keys() & {"detail_reduced", "tools_ignored"}:
                self._common_fields[flag] = chunk[flag]
            if reasoning := new.get("reasoning"):
                yield from self._add(_REASONING, reasoning)
            if choice["logprobs"]:
                self._held_logprobs += choice["logprobs"]["content"][output.num_reasoning_tokens :]
            is_in_text = self._kind is _MESSAGE and "tool_calls" not in new
            if new["content"] or (self._held_logprobs and is_in_text):  # a token may have no text
                yield from self._add(_MESSAGE, new["content"], logprobs=self._held_logprobs)
                self._held_logprobs = []
            for call in new.get("tool_calls", ()):
                if "id" in call:
                    yield from self._open(_CALL, call_id=call["id"], name=call["function"]["name"])
                if arguments := call["function"]["arguments"]:
                    yield from self._add(_CALL, arguments)
            self._is_complete = choice["finish_reason"] in ("stop", "tool_calls")

    def last_chunks(self) -> Iterator[Json]:
        status = "completed" if self._is_complete else "incomplete"
        if self._kind is None:
            yield from self._open(_MESSAGE)
        yield from self._close(status)
        usage = self._chat.usage()
        response = self._response(status)
        response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0}
            | usage.get("completion_tokens_details", {}),
            "total_tokens": usage["total_tokens"],
        }
        yield self._event(status, response=response)

    def error_chunk(self, error: ApiError) -> Json:
        """OpenAI's clients raise an exception for the `error` key, and others read the rest."""
        details: Json = error.body["error"]
        return details | {"type": "error", "sequence_number": next(self._numbers), "error": details}

    def _response(self, status: str) -> Json:
        reason = {"reason": "max_output_tokens"} if status == "incomplete" else None
        state = {"status": status, "incomplete_details": reason, "output": list(self._items)}
        return self._common_fields | state

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _content_event(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self._items)}
        part = {} if self._kind is _CALL else {"content_index": 0}
        return self._event(name, **place, **part, **fields)

    def _part(self, kind: _Kind) -> Json:
        part: Json = {"type": kind.text_type, "text": "".join(self._texts)}
        extra = {"annotations": [], "logprobs": list(self._logprobs)}
        return part | extra if kind is _MESSAGE else part

    def _open(self, kind: _Kind, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._kind = kind
        self._texts = []
        self._logprobs = []
        empty: dict[_Kind, Json] = {
            _REASONING: {"summary": [], "content": []},
            _MESSAGE: {"role": "assistant", "content": []},
            _CALL: {"arguments": ""},
        }
        item_id = f"{kind.id_prefix}_{uuid.uuid4().hex}"
        self._item = {"id": item_id, "type": kind.type, "status": "in_progress"}
        self._item |= empty[kind] | fields
        yield self._event("output_item.added", output_index=len(self._items), item=self._item)
        if kind is not _CALL:
            yield self._content_event("content_part.added", part=self._part(kind))

    def _add(self, kind: _Kind, text: str, **fields: Any) -> Iterator[Json]:
        if self._kind is not kind:
            yield from self._open(kind)
        self._texts.append(text)
        self._logprobs += fields.get("logprobs", ())
        yield self._content_event(f"{kind.text_type}.delta", delta=text, **fields)

    def _close(self, status: str) -> Iterator[Json]:
        if (kind := self._kind) is None:
            return
        text = "".join(self._texts)
        done = f"{kind.text_type}.done"
        if kind is _CALL:
            yield self._content_event(done, name=self._item["name"], arguments=text)
            item = self._item | {"status": status, "arguments": text}
        else:
            logprobs = {"logprobs": self._logprobs} if kind is _MESSAGE else {}
            yield self._content_event(done, text=text, **logprobs)
            yield self._content_event("content_part.done", part=self._part(kind))
            item = self._item | {"status": status, "content": [self._part(kind)]}
        yield self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        self._kind = None
