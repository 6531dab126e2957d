"""Finds the pages of a TIFF file. Pillow would parse every tag of every earlier page."""

import struct
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import BinaryIO

import numpy as np
from PIL.ExifTags import Base as Tag

from foveate.processors import cost
from foveate.processors.media.sources import EncodedImage
from foveate.processors.media.tiff import NOT_A_PAGE

_MAX_CACHED_FILES = 16
_MAX_TAGS = 2**16
_SHORT = 3  # a tag's type
_OFFSETS: OrderedDict[Hashable, list[int]] = OrderedDict()
_LOCK = threading.Lock()


def page_offsets(encoded: EncodedImage, limit: int) -> list[int]:
    """Where each page's directory starts. It stops after `limit` + 1 pages.

    Thumbnails, the levels of a pyramid and masks are not pages, unless they come first.
    """
    key = encoded.version()
    with _LOCK:
        if key in _OFFSETS:
            _OFFSETS.move_to_end(key)
            return _OFFSETS[key]
    offsets: list[int] = []
    with encoded.open() as file:
        for index, (offset, is_page) in enumerate(_directories(file)):
            if is_page or index == 0:
                offsets.append(offset)
            if len(offsets) > limit:
                break
    with _LOCK:
        _OFFSETS[key] = offsets
        if len(_OFFSETS) > _MAX_CACHED_FILES:
            _OFFSETS.popitem(last=False)
    return offsets


def _directories(file: BinaryIO) -> Iterator[tuple[int, bool]]:
    """A directory that is cut off counts as a page, so that its loss is reported."""
    header = file.read(16).ljust(16, b"\0")
    order = "<" if header.startswith(b"II") else ">"
    is_big = 43 in header[2:4]
    pointer = struct.Struct(order + ("Q" if is_big else "I"))
    tag_count = struct.Struct(order + ("Q" if is_big else "H"))
    entry_bytes = 4 + 2 * pointer.size
    (offset,) = pointer.unpack_from(header, pointer.size)
    seen = set()
    while offset and offset not in seen:
        seen.add(offset)
        try:
            file.seek(offset)
            (count,) = tag_count.unpack(file.read(tag_count.size))
            count = min(count, _MAX_TAGS)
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
