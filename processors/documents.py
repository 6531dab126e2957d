"""Replaces each document among a prompt's images with its pages."""

from collections.abc import Sequence
from dataclasses import replace

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.admission import charge_opening
from foveate.processors.media.pages import (
    Page,
    PageRanges,
    check_dpi,
    count_pages,
    document_format,
)
from foveate.processors.media.sources import ImageLimits, is_file, resolve_source, unwrap
from foveate.processors.prompts import ImageInput

_MAX_PROMPT_PAGES = 1024  # refuses a book before each of its pages is measured


def expand_documents(
    images: Sequence[ImageInput], limits: ImageLimits, max_images: int | None
) -> list[list[ImageInput]]:
    """For each of `images`, the images that it stands for. A URL is downloaded only here."""
    charge_opening([image.source for image in images])
    groups = []
    total = len(images)
    for image in images:
        cost.check_aborted()
        sources = _pages_of(image, limits)
        total += len(sources) - 1
        if len(sources) > 1:
            _check_total(len(sources), total, max_images)
        groups.append([ImageInput(source, image.detail, image.options) for source in sources])
    return groups


def _pages_of(image: ImageInput, limits: ImageLimits) -> Sequence[object]:
    ranges = PageRanges() if image.pages is None else PageRanges.parse(image.pages)
    check_dpi(image.dpi)
    source = unwrap(image.source)
    if isinstance(source, Page):
        if image.pages is not None:
            raise RequestError("The image is already one page: leave out pages.")
        return [source if image.dpi is None else replace(source, dpi=image.dpi)]
    if not is_file(source):
        _select(ranges, 1, "the image")
        return [source]
    file = resolve_source(source, limits)
    count = count_pages(file, limits)
    numbers = _select(ranges, count, file.name)
    if count == 1 and document_format(file) != "PDF":
        return [file]
    return [Page(file, number, image.dpi) for number in numbers]


def _select(ranges: PageRanges, count: int, name: str) -> list[int]:
    if numbers := ranges.select(count):
        return numbers
    raise RequestError(f"pages selects nothing in {name}, whose last page is {count}: change it.")


def _check_total(pages: int, total: int, max_images: int | None) -> None:
    if max_images is not None and total > max_images:
        raise RequestError(
            f"With a document of {pages:,} pages the prompt has {total:,} images, but "
            f"limit_mm_per_prompt allows {max_images}: choose fewer with pages, such as "
            "'1-2', or raise the limit."
        )
    if total > _MAX_PROMPT_PAGES:
        raise RequestError(
            f"With a document of {pages:,} pages the prompt has over {_MAX_PROMPT_PAGES:,} "
            "images: choose fewer with pages, such as '1-2', or use `foveate batch`.",
            code=ErrorCode.PROMPT_TOO_LONG,
        )
