"""Digests of a row's image files, by which a report knows the pictures that were answered."""

import functools
import hashlib
from collections.abc import Hashable, Iterable

from foveate.processors.errors import RequestError
from foveate.processors.media.pages import Page
from foveate.processors.media.sources import EncodedImage, ImageLimits, ImageSource, resolve_source

_HEX_DIGITS = 16  # enough to notice a change, and every row stores one


def images_digest(sources: Iterable[ImageSource | Page], max_bytes: int) -> str | None:
    """None if a file cannot be read. Output folders store the result, so it must never change."""
    whole = hashlib.sha256()
    limits = ImageLimits(max_bytes=max_bytes)
    try:
        for source in sources:
            if isinstance(source, Page):
                file = resolve_source(source.document, limits)
                whole.update(_document_digest(file, file.version()) + b"%d" % source.number)
            else:
                whole.update(_file_digest(resolve_source(source, limits)))
    except (RequestError, OSError):
        return None
    return whole.hexdigest()[:_HEX_DIGITS]


def _file_digest(file: EncodedImage) -> bytes:
    with file.open() as opened:
        return bytes(hashlib.file_digest(opened, "sha256").digest())  # type: ignore[call-overload]


@functools.lru_cache(8)
def _document_digest(file: EncodedImage, version: Hashable) -> bytes:
    """A document is read once, and not for each of its pages."""
    return _file_digest(file)
