"""Opens a PNG without its optional metadata, which Pillow refuses when it is large or damaged."""

import contextlib
import io
import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from PIL import Image, PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_MAX_CHUNKS = 2**18  # 128 MiB in the usual chunks of 8 KiB is 2**14
_MAX_METADATA_BYTES = 2**25  # read and inflated in all, in search of an orientation
_MAX_KEYWORD_BYTES = 80
_XMP = b"XML:com.adobe.xmp"
_EXIF_KEYWORDS = (b"exif", b"Raw profile type exif", b"Raw profile type APP1")
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(="|>)[0-9]')
_GREY = 0
_RGB = 2


class _Chunk(NamedTuple):
    kind: bytes
    start: int  # of its data
    length: int


def open_png(file: BinaryIO, with_pixels: bool) -> Image.Image:
    """Pillow gets a copy with only the chunks that decide the pixels and their shape."""
    copy = io.BytesIO()
    copy.write(SIGNATURE)
    has_pixels = False
    for chunk in _chunks(file):
        is_header = chunk.kind in (b"IHDR", b"PLTE", b"tRNS") and not has_pixels
        if is_header and chunk.length > 768:
            raise ValueError(f"its {chunk.kind.decode()} chunk is too long")
        if is_header or (chunk.kind == b"IDAT" and with_pixels):
            file.seek(chunk.start - 8)
            copy.write(file.read(chunk.length + 12))  # with its length, type and checksum
        has_pixels |= chunk.kind == b"IDAT"
        if has_pixels and not with_pixels:
            copy.write(b"\0\0\0\0IDAT")
            break
    copy.seek(len(SIGNATURE) + 16)
    depth_and_colour = copy.read(2)
    copy.seek(0)
    image = PngImagePlugin.PngImageFile(copy)
    if "transparency" in image.info:
        _scale_transparent_colour(image, *depth_and_colour)
    image.info.update(read_metadata(file))
    return image


def read_metadata(file: BinaryIO) -> dict[str, object]:
    """The orientation and pixel density, as Pillow's `info`. They may follow the pixel data."""
    info: dict[str, object] = {}
    room = _MAX_METADATA_BYTES
    for chunk in _chunks(file):
        if chunk.kind == b"pHYs" and chunk.length == 9 and len(data := file.read(9)) == 9:
            x, y, per_metre = struct.unpack(">IIB", data)
            info |= {"dpi": (x * 0.0254, y * 0.0254)} if per_metre else {"aspect": (x, y)}
        elif chunk.kind == b"eXIf" and "exif" not in info:
            info["exif"] = file.read(min(chunk.length, _MAX_METADATA_BYTES))
        elif chunk.kind in (b"tEXt", b"zTXt", b"iTXt") and room > 0:
            keyword = file.read(min(chunk.length, _MAX_KEYWORD_BYTES)).partition(b"\0")[0]
            if keyword != _XMP and keyword not in _EXIF_KEYWORDS:
                continue
            file.seek(chunk.start)
            text = _text(chunk.kind, file.read(min(chunk.length, room)), room)
            room = room - max(chunk.length, len(text)) if text else 0
            if keyword == _XMP:
                if match := _XMP_ORIENTATION.search(text):
                    info["xmp"] = match[0]
            elif keyword == b"exif":
                info.setdefault("exif", text)
            else:  # ImageMagick's form: three lines of header, then hexadecimal
                with contextlib.suppress(ValueError):
                    info.setdefault("exif", bytes.fromhex(text.split(b"\n", 3)[-1].decode()))
    return info


def _chunks(file: BinaryIO) -> Iterator[_Chunk]:
    """Leaves the file at each chunk's data."""
    position = len(SIGNATURE)
    size = file.seek(0, os.SEEK_END)
    for _ in range(_MAX_CHUNKS):
        file.seek(position)
        header = file.read(8)
        if len(header) < 8 or header[4:] == b"IEND":
            return
        length = int.from_bytes(header[:4])
        yield _Chunk(header[4:], position + 8, min(length, size - position - 8))
        position += length + 12
    raise ValueError(f"it has over {_MAX_CHUNKS:,} chunks")


def _text(kind: bytes, data: bytes, max_bytes: int) -> bytes:
    """A text chunk's text, or nothing if it is damaged."""
    text = data.partition(b"\0")[2]
    is_compressed = kind == b"zTXt" or (kind == b"iTXt" and text.startswith(b"\1"))
    if kind != b"tEXt":
        text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
    try:
        return zlib.decompressobj().decompress(text, max_bytes) if is_compressed else text
    except zlib.error:
        return b""


def _scale_transparent_colour(image: Image.Image, depth: int, colour_type: int) -> None:
    """Pillow scales these samples to 8 bits, but not the colour that they are compared with."""
    colour = image.info["transparency"]
    if colour_type == _GREY and depth in (2, 4):
        image.info["transparency"] = colour % 2**depth * (255 // (2**depth - 1))
    elif colour_type == _RGB and depth == 16:
        image.info["transparency"] = tuple(sample >> 8 for sample in colour)
