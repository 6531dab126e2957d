"""Finds the pages of a TIFF file. Pillow would parse every tag of every earlier page."""

import itertools
import os
import struct
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import BinaryIO

import numpy as np
from PIL.ExifTags import Base as Tag

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.decoding.tiff import NOT_A_PAGE
from foveate.processors.media.sources import EncodedImage

_MAX_CACHED_FILES = 16
_MAX_TAGS = 2**16
_MAX_DIRECTORIES = 400_000
_SHORT = 3  # a tag's type
_OFFSETS: OrderedDict[Hashable, list[int]] = OrderedDict()
_LOCK = threading.Lock()


def page_offsets(encoded: EncodedImage) -> list[int]:
    """Where each page's directory starts.

    Thumbnails, the levels of a pyramid and masks are not pages, unless they come first.
    """
    key = encoded.version()
    with _LOCK:
        if key in _OFFSETS:
            _OFFSETS.move_to_end(key)
            return _OFFSETS[key]
    with encoded.open() as file:
        found = list(itertools.islice(_directories(file), _MAX_DIRECTORIES + 1))
    if len(found) > _MAX_DIRECTORIES:
        raise RequestError(
            f"Cannot read {encoded.name}: it holds over {_MAX_DIRECTORIES:,} images. Split it.",
            code=ErrorCode.DOCUMENT_TOO_LARGE,
        )
    offsets = [offset for index, (offset, is_page) in enumerate(found) if is_page or index == 0]
    with _LOCK:
        _OFFSETS[key] = offsets
        if len(_OFFSETS) > _MAX_CACHED_FILES:
            _OFFSETS.popitem(last=False)
    return offsets


def _directories(file: BinaryIO) -> Iterator[tuple[int, bool]]:
    """A directory that is damaged or cut off counts as a page, so that its loss is reported."""
    header = file.read(16).ljust(16, b"\0")
    order = "<" if header.startswith(b"II") else ">"
    is_big = 43 in header[2:4]
    pointer = struct.Struct(order + ("Q" if is_big else "I"))
    tag_count = struct.Struct(order + ("Q" if is_big else "H"))
    entry_bytes = 4 + 2 * pointer.size
    (offset,) = pointer.unpack_from(header, pointer.size)
    seen = set()
    bytes_left = file.seek(0, os.SEEK_END)  # directories that overlap could be read for minutes
    while offset and offset not in seen:
        seen.add(offset)
        try:
            file.seek(offset)
            (count,) = tag_count.unpack(file.read(tag_count.size))
            bytes_left -= count * entry_bytes
            if count > _MAX_TAGS or bytes_left < 0:
                raise ValueError
            cost.charge(cost.SECONDS_PER_PART + count * entry_bytes * cost.SECONDS_PER_IMAGE_BYTE)
            entries = file.read(count * entry_bytes)
            (following,) = pointer.unpack(file.read(pointer.size))
        except (struct.error, OSError, OverflowError, ValueError):
            yield offset, True
            return
        tags = np.frombuffer(entries, f"{order}u2")[:: entry_bytes // 2]
        subfile_type = 0
        for start in np.flatnonzero(tags == Tag.NewSubfileType)[:1] * entry_bytes:
            (kind,) = struct.unpack_from(f"{order}H", entries, start + 2)
            value = order + ("H" if kind == _SHORT else "I")
            (subfile_type,) = struct.unpack_from(value, entries, start + 4 + pointer.size)
        yield offset, not subfile_type & NOT_A_PAGE
        offset = following
