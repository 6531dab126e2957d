"""A PDF's page count, and each page's size, pixels and text. Failures become `RequestError`."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace

from PIL import Image

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Size
from foveate.processors.media.pdf import pdfium_pool
from foveate.processors.media.pdf.reading_order import Line, in_reading_order
from foveate.processors.media.sources import EncodedImage, ImageLimits

BITMAP_BYTES = 4  # for each pixel
_FILE_ERROR = 2  # PDFium's FPDF_ERR_ codes
_PASSWORD_ERROR = 4
_SECURITY_ERROR = 5
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\xad\ufffe\uffff]")
_WORD_CONTINUES = "\x02"  # PDFium's mark for a hyphen that ends a line
# Multiples of `page_seconds`.
_PROMPT_TIME = 6
_TEXT_TIME = 0.2

_prompt_seconds: ContextVar[float | None] = ContextVar("prompt_seconds", default=None)


@contextlib.contextmanager
def one_prompt() -> Iterator[None]:
    """Adds up the time of all pages, so that many slow ones cannot hold a thread for minutes."""
    token = _prompt_seconds.set(0.0)
    try:
        yield
    finally:
        _prompt_seconds.reset(token)


class Pdf:
    """Holds nothing open. Pages are numbered from 1."""

    def __init__(self, file: EncodedImage, limits: ImageLimits) -> None:
        cost.charge(cost.SECONDS_PER_PAGE)
        self._file = file
        self._key = file.version()
        self._limits = limits

    def count_pages(self) -> int:
        return int(self._call("count").fields["count"])

    def points(self, number: int) -> tuple[float, float]:
        """The width and height that a viewer shows, in 1/72 inch."""
        width, height = self._call("measure", number).fields["size"]
        return width, height

    def render(self, number: int, size: Size) -> Image.Image:
        pixels = self._call("render", number, size).buffer
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    def text(self, number: int) -> str:
        """Empty if it cannot be read: the text is only a draft, and must not fail a request."""
        try:
            found = self._call("text", number).fields["lines"]
        except RequestError:
            return ""
        lines = [
            Line(text if text.endswith(_WORD_CONTINUES) else f"{text.rstrip()}\n", *box)
            for text, *box in found
        ]
        text = _NOT_TEXT.sub("", in_reading_order(lines))
        return text.encode(errors="ignore").decode()  # without halves of surrogate pairs

    def _call(
        self, task: str, number: int | None = None, size: Size | None = None
    ) -> pdfium_pool.Reply:
        cost.check_aborted()
        limits = self._limits
        if task == "text":
            limits = replace(limits, page_seconds=_TEXT_TIME * limits.page_seconds)
        name = self._file.name if number is None else page_name(self._file, number)
        arguments = () if number is None else (number - 1, *(size or ()))
        buffer_bytes = BITMAP_BYTES * size[0] * size[1] if size else 0
        call = pdfium_pool.Call(self._key, self._file.content, task, arguments, buffer_bytes)
        self._check_prompt_time(name)
        try:
            reply = pdfium_pool.POOL.call(call, limits)
        except pdfium_pool.OutOfTime:
            _add_prompt_time(limits.page_seconds)
            raise RequestError(
                f"Cannot read {name}: it takes over {limits.page_seconds:g} seconds. Simplify "
                "the PDF, or raise max_page_seconds.",
                code=ErrorCode.DOCUMENT_TOO_LARGE,
            ) from None
        except pdfium_pool.OutOfMemory:
            raise RequestError(
                f"Cannot read {name}: it takes over {pdfium_pool.memory_limit(limits):,} bytes "
                "of memory. Simplify the PDF, or raise image_memory_bytes.",
                code=ErrorCode.DOCUMENT_TOO_LARGE,
            ) from None
        except pdfium_pool.Crashed as error:
            raise _damaged(name, f"PDFium crashed: {error}") from None
        _add_prompt_time(reply.fields["seconds"])
        if "error" in reply.fields:
            raise _to_error(name, reply.fields["error"], reply.fields["code"])
        return reply

    def _check_prompt_time(self, name: str) -> None:
        if (_prompt_seconds.get() or 0) > (limit := _PROMPT_TIME * self._limits.page_seconds):
            raise RequestError(
                f"Cannot read {name}: the prompt's pages take over {limit:g} seconds in all. "
                "Choose fewer with pages, or raise max_page_seconds.",
                code=ErrorCode.DOCUMENT_TOO_LARGE,
            )


def _add_prompt_time(seconds: float) -> None:
    if (spent := _prompt_seconds.get()) is not None:
        _prompt_seconds.set(spent + seconds)


def page_name(file: EncodedImage, number: int) -> str:
    return f"page {number} of {file.name}"


def _to_error(name: str, message: str, code: int | None) -> RequestError:
    if code in (_PASSWORD_ERROR, _SECURITY_ERROR):
        return RequestError(
            f"Cannot read {name}: it is an encrypted PDF, which needs a password or a key. Save "
            "a copy without encryption, as `qpdf --decrypt` does.",
            code=ErrorCode.ENCRYPTED_DOCUMENT,
        )
    if code == _FILE_ERROR:
        return RequestError(
            f"Cannot read {name}: check the path and its permissions.",
            code=ErrorCode.UNREADABLE_FILE,
        )
    return _damaged(name, message.rstrip("."))


def _damaged(name: str, cause: str) -> RequestError:
    return RequestError(
        f"Cannot read {name} ({cause}): the PDF is damaged or cut off. Copy or export it again.",
        code=ErrorCode.INVALID_DOCUMENT,
    )
