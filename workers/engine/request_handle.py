"""A submitted request as its caller sees it: a stream of deltas, and then the whole output."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace

from foveate.workers.engine.reply_parser import ReplyDelta
from foveate.workers.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
    RequestOutput,
    join_tool_calls,
)


@dataclass(slots=True)
class RequestTimes:
    """Times on the monotonic clock, or 0 for what has not happened yet."""

    arrived: float
    first_step: float = 0.0
    first_token: float = 0.0
    preprocessing_seconds: float = 0.0


@dataclass(slots=True)
class _Cursor:
    """How much of one completion a reader has taken."""

    tokens: int = 0
    characters: int = 0
    finished: bool = False


class RequestHandle:
    """The engine writes to it from its threads. Any thread or event loop may read it."""

    def __init__(self, request_id: str, n: int, waited: float = 0.0) -> None:
        self.times = RequestTimes(time.monotonic() - waited)
        self.output = RequestOutput(request_id=request_id)  # complete once `future` is done
        self.future: Future[RequestOutput] = Future()  # never holds an exception
        self.future.set_running_or_notify_cancel()  # so that only `LLMEngine.abort` cancels it
        self.exception: BaseException | None = None
        self.num_completions = n
        self._completions = [CompletionOutput(index=index) for index in range(n)]
        # One string per token of each unfinished completion, joined when it finishes.
        self._texts: dict[int, list[str]] = {index: [] for index in range(n)}
        self._replies: dict[int, list[ReplyDelta]] = {}  # by token, if a completion is parsed
        self._readers: tuple[Callable[[], object], ...] = ()
        self._lock = threading.Lock()

    def result(self) -> RequestOutput:
        """Waits for the whole output, and raises if the request failed."""
        output = self.future.result()
        if self.exception is not None:
            raise self.exception
        return output

    def stream(self) -> Iterator[CompletionOutput]:
        """Yields the new part of each completion. A slow reader gets fewer, longer deltas."""
        updated = threading.Event()
        with self.reading(updated.set) as read:
            while (deltas := read()) is not None:
                yield from deltas
                if not deltas:
                    updated.wait()
                    updated.clear()

    @contextlib.contextmanager
    def reading(
        self, wake: Callable[[], object]
    ) -> Iterator[Callable[[], list[CompletionOutput] | None]]:
        """Yields a function that returns the unread deltas, or None after the last one.

        `wake` is called, from any thread, when there is more to read.
        """
        cursors = [_Cursor() for _ in self._completions]

        def read() -> list[CompletionOutput] | None:
            with self._lock:
                deltas = list(filter(None, map(self._take_delta, self._completions, cursors)))
                return None if self.output.finished and not deltas else deltas

        with self._lock:
            self._readers += (wake,)
        try:
            yield read
        finally:
            with self._lock:
                at = self._readers.index(wake)
                self._readers = self._readers[:at] + self._readers[at + 1 :]

    def append(
        self,
        index: int,
        token_id: int,
        text: str,
        logprobs: dict[int, Logprob] | None = None,
        finish_reason: FinishReason | None = None,
        stop_reason: int | str | None = None,
        reply: ReplyDelta | None = None,
    ) -> None:
        """Adds a token to a completion. After an abort or a failure, it is ignored."""
        completion = self._completions[index]
        with self._lock:
            if completion.finish_reason:
                return
            completion.token_ids.append(token_id)
            self._texts[index].append(text)
            if reply:
                self._replies.setdefault(index, []).append(reply)
            if logprobs:
                completion.logprobs = completion.logprobs or []
                completion.logprobs.append(logprobs)
                total = completion.cumulative_logprob or 0.0
                completion.cumulative_logprob = total + logprobs[token_id].logprob
            is_last = finish_reason and self._finish(completion, finish_reason, stop_reason)
        if is_last:
            self.future.set_result(self.output)
        for wake in self._readers:
            wake()

    def record_prediction(self, index: int, accepted: int, rejected: int) -> None:
        """Call before the completion's last token is appended."""
        self._completions[index].accepted_prediction_tokens = accepted
        self._completions[index].rejected_prediction_tokens = rejected

    def abort(self, error: BaseException | None = None) -> None:
        """Ends every unfinished completion, and keeps what each has so far.

        With an `error`, the request has failed. A copy is stored, as a traceback may hold tensors.
        """
        with self._lock:
            if self.output.finished:
                return
            self.exception = copy.copy(error)
            self.output.error = str(error) if error else None
            for index in list(self._texts):
                self._finish(self._completions[index], "error" if error else "abort", None)
        self.future.set_result(self.output)
        for wake in self._readers:
            wake()

    def _finish(
        self, completion: CompletionOutput, reason: FinishReason, stop_reason: int | str | None
    ) -> bool:
        """Returns True if that was the request's last unfinished completion."""
        completion.text = "".join(self._texts.pop(completion.index))
        self._set_reply(completion, 0)
        completion.finish_reason = reason
        completion.stop_reason = stop_reason
        if not self._texts:
            self.output.outputs = self._completions
            self.output.finished = True
        return self.output.finished

    def _take_delta(self, completion: CompletionOutput, cursor: _Cursor) -> CompletionOutput | None:
        start = cursor.tokens
        if start == len(completion.token_ids) and cursor.finished == completion.finished():
            return None
        if completion.finished():
            text = completion.text[cursor.characters :]
        else:
            text = "".join(self._texts[completion.index][start:])
        cursor.tokens = len(completion.token_ids)
        cursor.characters += len(text)
        cursor.finished = completion.finished()
        logprobs = (completion.logprobs or [])[start:]
        delta = replace(
            completion,
            text=text,
            token_ids=completion.token_ids[start:],
            logprobs=logprobs or None,
            cumulative_logprob=completion.cumulative_logprob if logprobs else None,
        )
        self._set_reply(delta, start)
        return delta

    def _set_reply(self, completion: CompletionOutput, start: int) -> None:
        """Sets the reasoning and the tool calls of the tokens from `start` on."""
        if completion.index in self._replies:
            new = self._replies[completion.index][start:]
            completion.reasoning = "".join(delta.reasoning for delta in new) or None
            completion.tool_calls = join_tool_calls(c for delta in new for c in delta.tool_calls)
            completion.num_reasoning_tokens = sum(delta.is_reasoning_token for delta in new)
