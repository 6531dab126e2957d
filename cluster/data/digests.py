"""Digests of a row's image files, by which a report knows the pictures that were answered."""

import functools
import hashlib
from collections.abc import Hashable, Iterable

from foveate.processors.errors import RequestError
from foveate.processors.media.pages import Page
from foveate.processors.media.sources import EncodedImage, ImageLimits, ImageSource, resolve_source
from foveate.processors.media.video_formats import is_video

_HEX_DIGITS = 16  # enough to notice a change, and every row stores one
_VIDEO_START_BYTES = 2**22


def images_digest(sources: Iterable[ImageSource | Page], max_bytes: int) -> str | None:
    """None if a file cannot be read. Output folders store the result, so it must never change."""
    whole = hashlib.sha256()
    limits = ImageLimits(max_bytes=max_bytes)
    try:
        for source in sources:
            if not isinstance(source, Page) and is_video(source, reads_file=True):
                whole.update(_video_digest(resolve_source(source, limits, "video")))
            elif isinstance(source, Page):
                file = resolve_source(source.document, limits)
                whole.update(_document_digest(file, file.version()) + b"%d" % source.number)
            else:
                whole.update(resolve_source(source, limits).digest())
    except (RequestError, OSError):
        return None
    return whole.hexdigest()[:_HEX_DIGITS]


def _video_digest(file: EncodedImage) -> bytes:
    """Of its size and its start, since the whole may be gigabytes."""
    with file.open() as opened:
        return hashlib.sha256(b"%d " % file.size() + opened.read(_VIDEO_START_BYTES)).digest()


@functools.lru_cache(8)
def _document_digest(file: EncodedImage, version: Hashable) -> bytes:
    """A document is read once, and not for each of its pages."""
    return file.digest()
