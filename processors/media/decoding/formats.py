"""Opens and loads image files with Pillow, without reading or changing its global limits.

`Image.open` applies `MAX_IMAGE_PIXELS`, which belongs to the application. The plugins' classes are
called directly instead, and the caller applies `max_image_pixels`.
"""

import contextlib
import io
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO, cast

from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from foveate.processors.cost import check_aborted
from foveate.processors.media.decoding import png
from foveate.processors.media.decoding.tiff import TiffFile, TiffPage, allocate

# Pillow parses a header in Python, with a few reads for each segment, tag or stray byte.
_MAX_HEADER_READS = 2**18


class _GifFile(GifImagePlugin.GifImageFile):
    @property
    def disposal_method(self) -> int:
        """Only the first frame is used. With a method, opening fills a canvas for the second."""
        return 0

    @disposal_method.setter
    def disposal_method(self, _: int) -> None:
        pass


class _WebPFile(WebPImagePlugin.WebPImageFile):
    def _open(self) -> None:
        # Pillow 13 applies its limit to the size in the first read, so that read stops short of it.
        file = self.fp
        self.fp = cast(BinaryIO, _ShortFirstRead(cast(BinaryIO, file)))
        try:
            super()._open()
        finally:
            self.fp = file


class _ShortFirstRead:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        return self._file.read(min(size, 16))


class _HeaderReader:
    """A file that limits the number of reads."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._reads_left = _MAX_HEADER_READS

    def read(self, size: int = -1) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise ValueError(f"its header has over {_MAX_HEADER_READS:,} parts")
        return self._file.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def open_file(
    file: BinaryIO, with_pixels: bool, directory: int | None = None
) -> Image.Image | None:
    """Detects the format from the content. Returns None if it is not a supported one.

    The result can be loaded only if `with_pixels` is set. `directory` is a TIFF page's offset.
    """
    start = file.read(16)
    # Pillow's plugins raise these for a header that they cannot parse.
    unparsed = contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error)
    if start.startswith(png.SIGNATURE):
        with unparsed:
            return png.open_png(file, with_pixels)
    plugins = _plugins(start) if directory is None else [partial(TiffPage, directory=directory)]
    for plugin in plugins:
        file.seek(0)
        with unparsed:
            return plugin(file if with_pixels else cast(BinaryIO, _HeaderReader(file)))
    return None


def has_image_signature(start: bytes) -> bool:
    return start.startswith(png.SIGNATURE) or bool(_plugins(start))


def _plugins(start: bytes) -> list[Callable[[BinaryIO], Image.Image]]:
    if start.startswith(b"\xff\xd8\xff"):
        return [JpegImagePlugin.JpegImageFile]
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return [_WebPFile]
    if start.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return [TiffFile]
    if start.startswith(b"BM"):
        return [BmpImagePlugin.BmpImageFile]
    if start.startswith(b"GIF8"):
        return [_GifFile]
    if start[4:11] == b"ftypavi":
        return [AvifImagePlugin.AvifImageFile]
    if start[4:11] in (b"ftypmif", b"ftypmsf"):  # these brands can hold either codec
        return [AvifImagePlugin.AvifImageFile, _open_heif]
    return [_open_heif] if start[4:11] in (b"ftyphei", b"ftyphev") else []


def _open_heif(file: BinaryIO) -> Image.Image:
    from pillow_heif import HeifImageFile

    return cast(Image.Image, HeifImageFile(file))


def load(image: Image.Image) -> Image.Image:
    """A file that is cut off is an error, even if the application set `LOAD_TRUNCATED_IMAGES`."""
    if image.format == "HEIF" and ImageFile.LOAD_TRUNCATED_IMAGES:
        from pillow_heif import open_heif

        file = cast(Any, image).fp
        file.seek(0)
        return open_heif(io.BytesIO(file.read())).to_pillow()
    if isinstance(image, TiffFile):
        allocate(image)
    opened = cast(Any, image)
    read_chunks = opened.load_read if image.format == "PNG" else None

    def load_read(size: int) -> bytes:
        check_aborted()
        with contextlib.suppress(IndexError, struct.error):
            if data := (read_chunks or opened.fp.read)(size):
                return cast(bytes, data)
        raise OSError("image file is truncated")

    opened.load_read = load_read  # Pillow's hook for a plugin's own reader
    try:
        image.load()
    finally:
        del opened.load_read  # the reference cycle would keep the pixels in memory
    return image
