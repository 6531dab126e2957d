"""The pages of a PDF or a TIFF: naming, counting and choosing them. `open_image` renders one."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, Self

from PIL.TiffImagePlugin import PREFIXES

from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Size
from foveate.processors.media.decoding.formats import has_image_signature
from foveate.processors.media.decoding.tiff_pages import page_offsets
from foveate.processors.media.pdf.reader import Pdf
from foveate.processors.media.sources import EncodedImage, ImageLimits, ImageSource, resolve_source

MAX_PAGES = 100_000  # a PDF of 1 kB can claim a million
MAX_DPI = 2400
# About A4 at 144 dpi. It ignores the paper's size, which scanners often state wrongly.
_DEFAULT_PIXELS = 2_000_000
_MAX_SIDE = 8192
_PDF_HEADER_BYTES = 1024  # viewers look this far for the signature
_RANGE = re.compile(r"\s*([0-9]{1,9})?\s*(-)?\s*([0-9]{1,9})?\s*")
_MAX_RANGES_LENGTH = 2**16

# From a page's default size to the size that a model uses for it.
PageSizer = Callable[[Size], Size]


@dataclass(frozen=True, slots=True)
class Page:
    """One page of a document, as an image source. Nothing is read until it is opened."""

    document: ImageSource
    number: int  # from 1
    dpi: float | None = None  # of a PDF's page; None is the size that the model will use

    def __post_init__(self) -> None:
        if isinstance(self.number, bool) or not isinstance(self.number, Integral):
            raise RequestError(f"A page's number must be a whole number, not {self.number!r:.80}.")
        if self.number < 1:
            raise RequestError(f"Pages are numbered from 1, so there is no page {self.number}.")
        check_dpi(self.dpi)


@dataclass(frozen=True, slots=True)
class PageRanges:
    ranges: tuple[tuple[int, int | None], ...] = ((1, None),)  # first and last; None is the end

    @classmethod
    def parse(cls, text: object) -> Self:
        """Takes text such as "1-3,7,10-", or one page's number."""
        given = str(text) if isinstance(text, Integral) and int(text) >= 0 else text
        error = RequestError(f"pages must be like '1-3,7,10-', counted from 1, not {text!r:.80}.")
        if not isinstance(given, str) or len(given) > _MAX_RANGES_LENGTH:
            raise error
        ranges = []
        for piece in given.split(","):
            match = _RANGE.fullmatch(" ".join(piece.split()))
            start, dash, end = match.groups() if match else (None, None, None)
            if not (start or end) or (end and not dash):
                raise error
            first = int(start or 1)
            last = int(end) if end else None if dash else first
            if first < 1 or (last is not None and last < first):
                raise error
            ranges.append((first, last))
        return cls(tuple(ranges))

    def select(self, count: int) -> list[int]:
        """The chosen pages that a document of `count` pages has, each once and in order."""
        numbers: list[int] = []
        for first, last in sorted(self.ranges, key=lambda pair: pair[0]):
            start = max(first, numbers[-1] + 1) if numbers else first
            numbers += range(start, min(last or count, count) + 1)
        return numbers


def check_dpi(dpi: object) -> None:
    is_number = isinstance(dpi, Real) and not isinstance(dpi, bool)
    if dpi is not None and not (is_number and 1 <= dpi <= MAX_DPI):  # type: ignore[operator]
        raise RequestError(f"dpi must be a number from 1 to {MAX_DPI}, not {dpi!r:.80}.")


def count_pages(document: ImageSource, limits: ImageLimits) -> int:
    """The pages of a PDF or a TIFF. Any other file counts as one, and is not checked."""
    file = resolve_source(document, limits)
    kind = document_format(file)
    count = 1
    if kind == "PDF":
        count = Pdf(file, limits).count_pages()
    elif kind == "TIFF":
        count = max(1, len(page_offsets(file)))
    if count > MAX_PAGES:
        raise RequestError(
            f"Cannot read {file.name}: it has over {MAX_PAGES:,} pages. Split it.",
            code=ErrorCode.DOCUMENT_TOO_LARGE,
        )
    return count


def document_format(file: EncodedImage) -> Literal["PDF", "TIFF"] | None:
    with file.open() as opened:
        start = opened.read(_PDF_HEADER_BYTES)
    if start.startswith(tuple(PREFIXES)):
        return "TIFF"
    return "PDF" if b"%PDF" in start and not has_image_signature(start) else None


def render_size(points: tuple[float, float], dpi: float | None, sizer: PageSizer | None) -> Size:
    width, height = points
    if dpi is not None:  # rounded up, as pypdfium2 does
        return math.ceil(width * (dpi / 72)), math.ceil(height * (dpi / 72))
    size = scaled(points, math.sqrt(_DEFAULT_PIXELS / (width * height)))
    return sizer(size) if sizer else size


def scaled(size: tuple[float, float], scale: float) -> Size:
    """Keeps the shape. The scale is lowered for a page so thin that it would be very long."""
    scale = min(scale, _MAX_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
