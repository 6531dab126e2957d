"""Opens an image from any source: reads its size from the header, and decodes it on demand."""

import contextlib
import os
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO, cast

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Size
from foveate.processors.media.colour import array_to_rgb, channels_last, to_rgb
from foveate.processors.media.sources import EncodedImage, ImageLimits, resolve_source

IMAGE_EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")

# The transpose that undoes each EXIF orientation. Orientations 5 to 8 swap width and height.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# These locks protect Pillow's state, which all engines in a process share.
_PILLOW_LIMIT_LOCK = threading.Lock()
_USER_IMAGE_LOCKS = [threading.Lock() for _ in range(61)]


@dataclass(frozen=True, slots=True)
class OpenedImage:
    name: str  # for error messages
    size: Size  # after EXIF rotation
    decode: Callable[[], Image.Image]  # returns upright RGB

    @property
    def decode_bytes(self) -> int:
        """The peak memory of decoding and resizing, known from the header."""
        return 8 * self.size[0] * self.size[1]


def open_image(source: object, limits: ImageLimits) -> OpenedImage:
    """Decodes only the header. `source` is a PIL image, array, bytes, path or URL."""
    if isinstance(source, Mapping):  # Hugging Face datasets: {"bytes": ..., "path": ...}
        source = source.get("bytes") or source.get("path") or source
    if isinstance(source, Image.Image):
        opened = _from_pil(source)
    elif isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | EncodedImage):
        opened = _from_encoded(resolve_source(source, limits))
    elif hasattr(source, "__array__"):
        with _decoder_errors("the array"):
            array = channels_last(np.asarray(source))
        opened = OpenedImage(
            "the array", (array.shape[1], array.shape[0]), lambda: array_to_rgb(array)
        )
    else:
        raise RequestError(
            f"An image must be a PIL image, an array, bytes, a path or a URL, not "
            f"{'null' if source is None else type(source).__name__}."
        )
    width, height = opened.size
    if width < 1 or height < 1:
        raise _invalid_image(opened.name, f"it is {width}x{height}, and so has no pixels.")
    if width * height > limits.max_pixels:
        raise RequestError(
            f"Cannot read {opened.name}: {width}x{height} is over the limit of "
            f"{limits.max_pixels:,} pixels. Shrink it, or raise max_image_pixels.",
            code=ErrorCode.IMAGE_TOO_LARGE,
        )
    return opened


def _from_pil(image: Image.Image) -> OpenedImage:
    # A lazily opened image can be in many prompts, and Pillow cannot load it in two threads.
    lock = _USER_IMAGE_LOCKS[id(image) % len(_USER_IMAGE_LOCKS)]
    with lock, _decoder_errors("the image"):
        size, orientation = _size_and_orientation(image, "the image")

    def decode() -> Image.Image:
        with lock, _decoder_errors("the image"):
            return _decode(image, orientation)

    return OpenedImage("the image", size, decode)


def _from_encoded(encoded: EncodedImage) -> OpenedImage:
    with encoded.open() as file, _decoder_errors(encoded.name):
        size, orientation = _size_and_orientation(
            _open_with_pillow(file, encoded.name), encoded.name
        )

    def decode() -> Image.Image:
        with encoded.open() as file, _decoder_errors(encoded.name):
            image = _open_with_pillow(file, encoded.name)
            if sorted(image.size) != sorted(size):
                raise RequestError(f"{encoded.name} changed while it was read: try it again.")
            return _decode(image, orientation)

    return OpenedImage(encoded.name, size, decode)


def _open_with_pillow(file: BinaryIO, name: str) -> Image.Image:
    """Detects the format from the content, never from the extension."""
    start = file.read(16)
    if start.startswith(b"%PDF"):
        raise _invalid_image(name, "it is a PDF. Render its pages as images first.")
    with contextlib.suppress(UnidentifiedImageError), _without_pillow_limit():
        return Image.open(file, formats=_FORMATS)
    if start[4:8] == b"ftyp" and start[8:11] in (b"hei", b"hev", b"mif", b"msf"):
        from pillow_heif import HeifImageFile

        file.seek(0)
        return cast(Image.Image, HeifImageFile(file))
    raise _invalid_image(
        name,
        "it is not a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF image, or its header is "
        "damaged. Convert it to one of these.",
    )


def _size_and_orientation(image: Image.Image, name: str) -> tuple[Size, int]:
    """The size after rotation, and the EXIF orientation that `_decode` must undo."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if (pages := _count_pages(image)) > 1:
            raise _invalid_image(
                name,
                f"it is a TIFF of {pages} pages. Give each page as an image, "
                "such as [page.copy() for page in PIL.ImageSequence.Iterator(tiff)].",
            )
        return image.size, 1  # Pillow applies a TIFF's orientation itself
    orientation = _orientation(image)
    return (image.height, image.width) if orientation >= 5 else image.size, orientation


def _count_pages(tiff: TiffImagePlugin.TiffImageFile) -> int:
    """Thumbnails, the levels of a pyramid and masks are not pages."""
    if not tiff.is_animated:
        return 1
    current = tiff.tell()
    pages = 0
    for frame in range(tiff.n_frames):
        tiff.seek(frame)
        pages += frame == current or not tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101
    tiff.seek(current)
    return pages


def _orientation(image: Image.Image) -> int:
    try:
        file = getattr(image, "fp", None)
        trailing_exif = (
            image.format == "PNG" and file and "exif" not in image.info and _png_exif(file)
        )
        if trailing_exif:
            image.info["exif"] = trailing_exif
        # Call the base class's method: PNG's override decodes the pixels to find trailing EXIF.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # an image with damaged metadata is still usable
        return 1
    return orientation if isinstance(orientation, int) and orientation in _EXIF_TRANSPOSES else 1


def _png_exif(file: BinaryIO) -> bytes | None:
    """Finds an EXIF chunk without decoding. Some encoders put it after the pixel data."""
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"eXIf":
            return file.read(min(length, 2**20))
        file.seek(length + 4, os.SEEK_CUR)
    return None


def _decode(image: Image.Image, orientation: int) -> Image.Image:
    pillow_limit = Image.MAX_IMAGE_PIXELS
    if image.format == "TIFF" and pillow_limit and image.width * image.height > pillow_limit:
        with _without_pillow_limit():  # TIFF checks the limit again when it loads
            image.load()
    image.load()
    rgb = to_rgb(image)
    return rgb.transpose(_EXIF_TRANSPOSES[orientation]) if orientation != 1 else rgb


@contextlib.contextmanager
def _without_pillow_limit() -> Iterator[None]:
    """`max_image_pixels` replaces Pillow's limit, a global that the application may rely on."""
    with _PILLOW_LIMIT_LOCK:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextlib.contextmanager
def _decoder_errors(name: str) -> Iterator[None]:
    """Converts a decoder's exception to a `RequestError`."""
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # each decoder raises different types
        raise RequestError(
            f"Cannot decode {name} ({str(error).strip() or type(error).__name__}): it is damaged, "
            "cut off or already closed. Copy, save or open it again.",
            code=ErrorCode.INVALID_IMAGE,
        ) from None


def _invalid_image(name: str, reason: str) -> RequestError:
    return RequestError(f"Cannot read {name}: {reason}", code=ErrorCode.INVALID_IMAGE)
