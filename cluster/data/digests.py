"""Digests of a row's image files, by which a report knows the pictures that were answered."""

import hashlib
from collections.abc import Iterable

from foveate.processors.errors import RequestError
from foveate.processors.media.sources import ImageLimits, ImageSource, resolve_source

_HEX_DIGITS = 16  # enough to notice a change, and every row stores one


def images_digest(sources: Iterable[ImageSource], max_bytes: int) -> str | None:
    """None if a file cannot be read. Output folders store the result, so it must never change."""
    whole = hashlib.sha256()
    try:
        for source in sources:
            with resolve_source(source, ImageLimits(max_bytes=max_bytes)).open() as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
    except (RequestError, OSError):
        return None
    return whole.hexdigest()[:_HEX_DIGITS]
