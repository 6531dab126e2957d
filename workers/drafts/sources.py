"""Prepares a text layer for drafting, and counts how much of a prediction an answer has."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from foveate.workers.config.speculative import MAX_DRAFT_CHARACTERS

_START = -1  # before the first token of a prediction and of an answer
# PDFium's marks for a hyphen at the end of a line, and the soft hyphen.
_BROKEN_WORD = re.compile("[\x02\ufffe\xad]\\s*")
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})


def count_predicted(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """How many of the prediction's tokens are in the answer, in runs of three or at its start.

    This is OpenAI's meaning of accepted. It does not depend on which drafts the steps had room for.
    """
    unused = Counter(_trigrams(answer))
    accepted = 0
    counted_to = 0
    for end, trigram in enumerate(_trigrams(prediction), 1):
        if unused[trigram]:
            unused[trigram] -= 1
            accepted += min(3, end - counted_to)
            counted_to = end
    return min(accepted, len(answer))


def _trigrams(token_ids: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    padded = [_START, _START, *token_ids]
    return zip(padded, padded[1:], padded[2:], strict=False)


def as_prose(text_layer: str) -> str:
    """A model writes a paragraph as one line, where a text layer has the page's line breaks."""
    joined = _BROKEN_WORD.sub("", text_layer[:MAX_DRAFT_CHARACTERS])
    return " ".join(joined.translate(_LIGATURES).split())
