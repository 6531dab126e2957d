"""One answer so far, kept so that a token adds no object and a reader can take what is new."""

from dataclasses import replace
from typing import NamedTuple

from foveate.workers.config.outputs import CompletionOutput


class Bookmark(NamedTuple):
    tokens: int = 0
    texts: int = 0
    ended: bool = False


class Transcript:
    __slots__ = ("output", "texts")

    def __init__(self, index: int) -> None:
        self.output = CompletionOutput(index=index)  # its text is set by `whole`
        self.texts: list[str] = []

    def add(self, piece: CompletionOutput) -> None:
        output = self.output
        output.token_ids += piece.token_ids
        self.texts.append(piece.text)
        if piece.logprobs is not None:
            output.cumulative_logprob = piece.cumulative_logprob
            output.logprobs = output.logprobs or []
            output.logprobs += piece.logprobs
        output.finish_reason, output.stop_reason = piece.finish_reason, piece.stop_reason

    @property
    def end(self) -> Bookmark:
        return Bookmark(len(self.output.token_ids), len(self.texts), self.output.finished())

    def since(self, start: Bookmark) -> CompletionOutput:
        output = self.output
        logprobs = (output.logprobs or [])[start.tokens :]
        return replace(
            output,
            text="".join(self.texts[start.texts :]),
            token_ids=output.token_ids[start.tokens :],
            logprobs=logprobs or None,
            cumulative_logprob=output.cumulative_logprob if logprobs else None,
        )

    def whole(self, keep_bookmarks: bool) -> CompletionOutput:
        self.output.text = "".join(self.texts)
        if not keep_bookmarks:  # a million finished answers should not each hold their pieces
            self.texts = [self.output.text]
        return self.output
