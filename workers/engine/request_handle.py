"""A submitted request as its caller sees it: a stream of pieces, and then the whole output."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

from foveate.workers.config.outputs import CompletionOutput, RequestOutput
from foveate.workers.engine.transcript import Bookmark, Transcript


@dataclass(slots=True)
class Times:
    """On the monotonic clock. 0 stands for "not yet"."""

    arrived: float
    first_step: float = 0.0
    first_token: float = 0.0
    rendering: float = 0.0  # a duration


class RequestHandle:
    """The engine writes to it from its threads. Any thread or event loop may read it."""

    def __init__(self, request_id: str, answers: int, waited: float = 0.0) -> None:
        self.times = Times(time.monotonic() - waited)
        self.output = RequestOutput(request_id=request_id)  # complete once `future` is done
        self.future: Future[RequestOutput] = Future()  # never holds an exception
        self.future.set_running_or_notify_cancel()  # only the engine can end it: see `abort`
        self.exception: BaseException | None = None
        self._unfinished = set(range(answers))
        self._transcripts = [Transcript(index) for index in range(answers)]
        self._readers: tuple[Callable[[], object], ...] = ()
        self._lock = threading.Lock()

    def result(self) -> RequestOutput:
        """Waits for the whole output, and raises if the request failed."""
        output = self.future.result()
        if self.exception is not None:
            raise self.exception
        return output

    def stream(self) -> Iterator[CompletionOutput]:
        """What is new in each answer. A slow reader gets fewer, longer pieces."""
        news = threading.Event()
        with self.reading(news.set) as read:
            while (pieces := read()) is not None:
                yield from pieces
                if not pieces:
                    news.wait()
                    news.clear()

    def extend(self, index: int, token_id: int, text: str) -> None:
        """A quicker `publish`, for a token that has no logprobs and ends nothing."""
        transcript = self._transcripts[index]
        with self._lock:
            if index in self._unfinished:
                transcript.output.token_ids.append(token_id)
                transcript.texts.append(text)
        for wake in self._readers:
            wake()

    def publish(self, piece: CompletionOutput) -> None:
        with self._lock:
            if piece.index in self._unfinished:
                self._add(piece)
        self._announce()

    def end(
        self, reason: Literal["abort", "error"], exception: BaseException | None = None
    ) -> None:
        """Ends every unfinished answer, keeping what it has so far."""
        with self._lock:
            if self._unfinished and exception is not None:
                self.exception, self.output.error = exception, str(exception)
            for index in sorted(self._unfinished):
                self._add(CompletionOutput(index=index, finish_reason=reason))
        self._announce()

    def _add(self, piece: CompletionOutput) -> None:
        self._transcripts[piece.index].add(piece)
        if piece.finish_reason is not None:
            self._unfinished.remove(piece.index)

    def _announce(self) -> None:
        with self._lock:
            completes = not self._unfinished and not self.output.finished
            if completes:
                is_read = bool(self._readers)
                self.output.outputs = [own.whole(is_read) for own in self._transcripts]
                self.output.finished = True
        if completes:
            self.future.set_result(self.output)
        for wake in self._readers:
            wake()

    @contextlib.contextmanager
    def reading(
        self, wake: Callable[[], object]
    ) -> Iterator[Callable[[], list[CompletionOutput] | None]]:
        """Gives a function that returns the unread pieces, or None after the last.

        `wake` is called, from any thread, when there is news.
        """
        bookmarks = [Bookmark()] * len(self._transcripts)

        def read() -> list[CompletionOutput] | None:
            with self._lock:
                pairs = zip(self._transcripts, bookmarks, strict=True)
                unread = [own.since(start) for own, start in pairs if own.end != start]
                bookmarks[:] = [own.end for own in self._transcripts]
                return None if self.output.finished and not unread else unread

        with self._lock:
            self._readers += (wake,)
        try:
            yield read
        finally:
            with self._lock:
                at = self._readers.index(wake)
                self._readers = self._readers[:at] + self._readers[at + 1 :]
