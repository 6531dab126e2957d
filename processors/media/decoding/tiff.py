"""The parts of TIFF that Pillow reads wrongly, or leaves to its caller."""

import contextlib
from typing import Any, BinaryIO, TypeGuard, cast

import numpy as np
from PIL import Image, ImagePalette
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from foveate.processors.media.decoding.colour import SampleFormat

_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_YCBCR = 6
_SIGNED = 2
_SEPARATE_PLANES = 2
NOT_A_PAGE = 0b101  # the bits of NewSubfileType for a reduced image and a mask
_MAX_DIRECTORIES = 1000
# libtiff returns samples in the machine's byte order, and Pillow would swap these again.
_NATIVE_RAW_MODES = {
    "I;16S": "I;16NS",
    "I;16BS": "I;16NS",
    "I;32S": "I;32NS",
    "I;32BS": "I;32NS",
    "F;32F": "F;32NF",
    "F;32BF": "F;32NF",
}


class TiffFile(TiffImageFile):
    @property
    def use_load_libtiff(self) -> bool:
        """Pillow's own decoder takes each plane for 8 plain bits, and ignores subsampling."""
        tags = self.tag_v2
        has_planes = tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
        is_ycbcr = tags.get(Tag.PhotometricInterpretation) == _YCBCR
        # Some writers omit the tag for full-size chroma, although its default is 2 by 2.
        samples = tags[Tag.ImageWidth] * tags[Tag.ImageLength] * _first(self, Tag.SamplesPerPixel)
        is_short = sum(tags.get(Tag.StripByteCounts, ())) < samples
        subsampling = tags.get(Tag.YCbCrSubSampling, (2, 2) if is_short else (1, 1))
        # Pillow 11 calls YCbCr RGB, and cannot convert it.
        needs_conversion = is_ycbcr and (subsampling != (1, 1) or self.mode == "RGB")
        return tags.get(Tag.Compression, 1) != 1 or has_planes or needs_conversion

    @use_load_libtiff.setter
    def use_load_libtiff(self, _: bool) -> None:
        """Ignores Pillow's choice, which depends on its global READ_LIBTIFF."""

    def _setup(self) -> None:
        inverts_later = _inverts_later(self)
        if inverts_later:  # Pillow refuses most of these, and reads the others as black is zero
            self.tag_v2[Tag.PhotometricInterpretation] = _BLACK_IS_ZERO
        super()._setup()
        if inverts_later:
            self.tag_v2[Tag.PhotometricInterpretation] = _WHITE_IS_ZERO
        if self.use_load_libtiff:
            (tile,) = self.tile
            raw_mode, *others = cast(tuple[Any, ...], tile.args)
            self.tile = [tile._replace(args=(_NATIVE_RAW_MODES.get(raw_mode, raw_mode), *others))]
        # As libtiff does: some writers store a colour map in 8 bits instead of 16.
        if self.palette and max(colours := self.tag_v2[Tag.ColorMap]) < 256:
            self.palette = ImagePalette.raw("RGB;L", bytes(colours))


class TiffPage(TiffFile):
    """Only the page whose directory is at this offset."""

    def __init__(self, file: BinaryIO, directory: int) -> None:
        self._directory = directory
        super().__init__(file)

    def _seek(self, frame: int) -> None:
        self._TiffImageFile__next = self._directory  # Pillow has no public way to start there
        super()._seek(frame)
        self.is_animated = False

    @property
    def stored_bytes(self) -> int:
        tags = self.tag_v2
        return sum(tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts) or ())


def has_tags(image: Image.Image) -> TypeGuard[TiffImageFile]:
    """A pickled TIFF keeps its class, but loses its tags."""
    return isinstance(image, TiffImageFile) and hasattr(image, "tag_v2")


def allocate(tiff: TiffImageFile) -> None:
    """Call before loading. If Pillow allocates the pixels, it applies the application's limit."""
    if tiff.tile and tiff._im is None:
        stored_size = tiff.tag_v2[Tag.ImageWidth], tiff.tag_v2[Tag.ImageLength]
        tiff.im = Image.new(tiff.mode, stored_size).im


def sample_format(tiff: TiffImageFile) -> SampleFormat:
    bits = _first(tiff, Tag.BitsPerSample)
    is_signed = _first(tiff, Tag.SampleFormat) == _SIGNED
    dtype: type[np.integer[Any]] | None = None
    if tiff.mode == "I" and bits == 32 and not is_signed:
        dtype = np.uint32
    elif tiff.mode == "L" and is_signed:
        dtype = np.int8
    return SampleFormat(
        dtype=dtype,
        full_scale=2**12 - 1 if bits == 12 else None,
        white_is_zero=_inverts_later(tiff),
    )


def count_pages(tiff: TiffImageFile) -> int:
    """Thumbnails, the levels of a pyramid and masks are not pages."""
    if not tiff.is_animated:
        return 1
    current = tiff.tell()
    pages = 0
    with contextlib.suppress(EOFError):
        for frame in range(_MAX_DIRECTORIES):
            with contextlib.suppress(SyntaxError):  # its tags are read even if its pixels cannot be
                tiff.seek(frame)
            pages += frame == current or not tiff.tag_v2.get(Tag.NewSubfileType, 0) & NOT_A_PAGE
    tiff.seek(current)
    return pages


def buffer_bytes(tiff: TiffImageFile) -> int:
    """libtiff decodes a whole strip or tile at once, and a tile may be larger than the image."""
    if not tiff.use_load_libtiff:
        return 0
    tags = tiff.tag_v2
    height = tags[Tag.ImageLength]
    rows = tags.get(Tag.TileLength) or min(tags.get(Tag.RowsPerStrip) or height, height)
    pixels = (tags.get(Tag.TileWidth) or tags[Tag.ImageWidth]) * rows
    bits = _first(tiff, Tag.BitsPerSample) * _first(tiff, Tag.SamplesPerPixel)
    if tags.get(Tag.PhotometricInterpretation) == _YCBCR or "jpeg" in tiff.info["compression"]:
        bits += 32  # they are converted through a second buffer
    return int(pixels * bits // 8)


def _inverts_later(tiff: TiffImageFile) -> bool:
    """Whether white is zero, in a layout that Pillow does not invert."""
    is_plain = _first(tiff, Tag.BitsPerSample) <= 8 and _first(tiff, Tag.SamplesPerPixel) == 1
    return tiff.tag_v2.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO and not is_plain


def _first(tiff: TiffImageFile, tag: int) -> int:
    """The first value of a tag whose default is 1."""
    value = tiff.tag_v2.get(tag, 1)
    return int(value[0] if isinstance(value, tuple) else value)
