"""A PDF's page count, and each page's size, pixels and text. Failures become `RequestError`."""

import re

from PIL import Image

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Size
from foveate.processors.media import pdfium_pool
from foveate.processors.media.sources import EncodedImage, ImageLimits

BITMAP_BYTES = 4  # for each pixel
_FILE_ERROR = 2  # PDFium's FPDF_ERR_ codes
_PASSWORD_ERROR = 4
_SECURITY_ERROR = 5
# PDFium writes \x02 or \ufffe for a hyphen that ends a line, and joins the two lines.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\xad\ufffe\uffff]")


class Pdf:
    """Holds nothing open. Pages are numbered from 1."""

    def __init__(self, file: EncodedImage, limits: ImageLimits) -> None:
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
            return _NOT_TEXT.sub("", self._call("text", number).fields["text"]).strip()
        except RequestError:
            return ""

    def _call(
        self, task: str, number: int | None = None, size: Size | None = None
    ) -> pdfium_pool.Reply:
        cost.check_aborted()
        limits = self._limits
        name = self._file.name if number is None else page_name(self._file, number)
        arguments = () if number is None else (number - 1, *(size or ()))
        buffer_bytes = BITMAP_BYTES * size[0] * size[1] if size else 0
        call = pdfium_pool.Call(self._key, self._file.content, task, arguments, buffer_bytes)
        try:
            reply = pdfium_pool.POOL.call(call, limits)
        except pdfium_pool.OutOfTime:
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
        if "error" in reply.fields:
            raise _to_error(name, reply.fields["error"], reply.fields["code"])
        return reply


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
