"""Opens a prompt's images within its limit on pixels, and charges the cost of reading them."""

import math
from collections.abc import Iterable, Sequence

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.images import OpenedImage, open_image
from foveate.processors.media.pages import Page, PageSizer
from foveate.processors.media.sources import ImageLimits, scheme_of


def open_images(
    sources: list[object], limits: ImageLimits, sizers: Sequence[PageSizer] | None = None
) -> list[OpenedImage]:
    """Reads only the headers. `sizers` has one for each source."""
    charge_opening(sources)
    images = []
    for index, source in enumerate(sources):
        cost.check_aborted()
        images.append(open_image(source, limits, sizers[index] if sizers else None))
    if limits.max_prompt_pixels and (pixels := _pixels(images)) > limits.max_prompt_pixels:
        raise RequestError(
            f"The prompt's images have {pixels:,} pixels in all, and the limit is "
            f"{limits.max_prompt_pixels:,}. Send fewer or smaller images, or raise "
            "max_prompt_pixels.",
            code=ErrorCode.IMAGE_TOO_LARGE,
        )
    return images


def text_layer(images: Iterable[OpenedImage]) -> str:
    return "\n\n".join(filter(None, (image.read_text() for image in images)))


def charge_opening(sources: Iterable[object]) -> None:
    cost.charge(sum(map(_seconds_to_open, sources)))


def charge_decoding(images: Iterable[OpenedImage]) -> None:
    cost.charge(_pixels(images) * cost.SECONDS_PER_PIXEL)


def _pixels(images: Iterable[OpenedImage]) -> int:
    return sum(math.prod(image.size) for image in images)


def _seconds_to_open(source: object) -> float:
    if isinstance(source, Page):  # only a page's share of a file is read
        return _seconds_to_open(source.document) if isinstance(source.document, str) else 0
    if isinstance(source, str) and scheme_of(source) in ("http", "https"):
        return math.inf  # no limit can then interrupt the request and repeat its download
    return len(source) * cost.SECONDS_PER_IMAGE_BYTE if isinstance(source, str | bytes) else 0
