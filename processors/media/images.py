"""The one image loader. Any source gives its upright size first, and RGB pixels only when asked."""

import contextlib
import os
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from foveate.processors.errors import RequestError
from foveate.processors.media.colour import array_to_rgb, channels_last, to_rgb
from foveate.processors.media.sources import EncodedImage, ImageLimits, locate

IMAGE_EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
_FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF"

# What turns an image upright, for each EXIF orientation. From 5 on, the sides swap.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Both guard state that is Pillow's, and so is shared by all engines in a process.
_PILLOW_LIMIT_LOCK = threading.Lock()
_CALLERS_IMAGE_LOCKS = [threading.Lock() for _ in range(61)]


@dataclass(frozen=True, slots=True)
class OpenedImage:
    size: tuple[int, int]  # width and height, upright
    decode: Callable[[], Image.Image]


def open_image(source: object, limits: ImageLimits) -> OpenedImage:
    """Reads no more than a header. `source` is a PIL image, array, bytes, path or URL."""
    if isinstance(source, Mapping):  # Hugging Face datasets: {"bytes": ..., "path": ...}
        source = source.get("bytes") or source.get("path") or source
    if isinstance(source, Image.Image):
        name, opened = "the image", _from_pil(source)
    elif isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | EncodedImage):
        encoded = locate(source, limits)
        name, opened = encoded.name, _from_encoded(encoded)
    elif hasattr(source, "__array__"):
        with _explaining_damage("the array"):
            array = channels_last(np.asarray(source))
        size = (array.shape[1], array.shape[0])
        name, opened = "the array", OpenedImage(size, lambda: array_to_rgb(array))
    else:
        raise RequestError(
            f"An image must be a PIL image, an array, bytes, a path or a URL, not "
            f"{'null' if source is None else type(source).__name__}."
        )
    width, height = opened.size
    if width < 1 or height < 1:
        raise RequestError(f"Cannot read {name}: it is {width}x{height}, and so has no pixels.")
    if width * height > limits.max_pixels:
        raise RequestError(
            f"Cannot read {name}: {width}x{height} is over the limit of {limits.max_pixels:,} "
            "pixels. Shrink it, or raise max_image_pixels."
        )
    return opened


def _from_pil(image: Image.Image) -> OpenedImage:
    # One lazily opened image may be in many prompts, and Pillow cannot load it in two threads.
    lock = _CALLERS_IMAGE_LOCKS[id(image) % len(_CALLERS_IMAGE_LOCKS)]
    with lock, _explaining_damage("the image"):
        size, orientation = _inspect(image, "the image")

    def decode() -> Image.Image:
        with lock, _explaining_damage("the image"):
            return _decode(image, orientation)

    return OpenedImage(size, decode)


def _from_encoded(encoded: EncodedImage) -> OpenedImage:
    with encoded.open() as file, _explaining_damage(encoded.name):
        size, orientation = _inspect(_identify(file, encoded.name), encoded.name)

    def decode() -> Image.Image:
        with encoded.open() as file, _explaining_damage(encoded.name):
            image = _identify(file, encoded.name)
            if sorted(image.size) != sorted(size):
                raise RequestError(f"{encoded.name} changed while it was read: try it again.")
            return _decode(image, orientation)

    return OpenedImage(size, decode)


def _identify(file: BinaryIO, name: str) -> Image.Image:
    """By content, never by extension."""
    start = file.read(16)
    file.seek(0)
    if start.startswith(b"%PDF"):
        raise RequestError(f"Cannot read {name}: it is a PDF. Render its pages as images first.")
    with contextlib.suppress(UnidentifiedImageError), _without_pillows_limit():
        return Image.open(file, formats=_FORMATS)
    if start[4:8] == b"ftyp" and start[8:11] in (b"hei", b"hev", b"mif", b"msf"):
        from pillow_heif import HeifImageFile

        file.seek(0)
        image: Image.Image = HeifImageFile(file)
        return image
    raise RequestError(
        f"Cannot read {name}: it is not a {_FORMAT_NAMES} image, or its header is damaged. "
        "Convert it to one of these."
    )


def _inspect(image: Image.Image, name: str) -> tuple[tuple[int, int], int]:
    """The upright size, and the orientation that is still to be undone."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if (pages := _count_pages(image)) > 1:
            raise RequestError(
                f"Cannot read {name}: it is a TIFF of {pages} pages. Give each page as an image, "
                "such as [page.copy() for page in PIL.ImageSequence.Iterator(tiff)]."
            )
        return image.size, 1  # Pillow turns a TIFF upright by itself
    orientation = _orientation(image)
    return (image.height, image.width) if orientation >= 5 else image.size, orientation


def _count_pages(tiff: TiffImagePlugin.TiffImageFile) -> int:
    """Thumbnails, the levels of a pyramid and masks are not pages."""
    if not tiff.is_animated:
        return 1
    current, pages = tiff.tell(), 0
    for frame in range(tiff.n_frames):
        tiff.seek(frame)
        pages += frame == current or not tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101
    tiff.seek(current)
    return pages


def _orientation(image: Image.Image) -> int:
    try:
        file = getattr(image, "fp", None)
        late = image.format == "PNG" and file and "exif" not in image.info and _png_exif(file)
        if late:
            image.info["exif"] = late
        # The base method, since PNG's own decodes the pixels to see what follows them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata does not spoil the picture
        return 1
    return orientation if isinstance(orientation, int) and orientation in _UPRIGHT else 1


def _png_exif(file: BinaryIO) -> bytes | None:
    """Some writers put the EXIF chunk after the pixels."""
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        if kind == b"eXIf":
            return file.read(min(length, 2**20))
        file.seek(length + 4, os.SEEK_CUR)
    return None


def _decode(image: Image.Image, orientation: int) -> Image.Image:
    pillows_limit = Image.MAX_IMAGE_PIXELS
    if image.format == "TIFF" and pillows_limit and image.width * image.height > pillows_limit:
        with _without_pillows_limit():  # TIFF checks it again on loading
            image.load()
    image.load()
    rgb = to_rgb(image)
    return rgb.transpose(_UPRIGHT[orientation]) if orientation != 1 else rgb


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Ours replaces it, and Pillow has it only as a global, which is the application's to keep."""
    with _PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextlib.contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # each decoder has errors of its own
        raise RequestError(
            f"Cannot decode {name} ({str(error).strip() or type(error).__name__}): it is damaged, "
            "cut off or already closed. Copy, save or open it again."
        ) from None


class PixelBudget:
    """Bounds the decoded pixels that all threads hold at once. A larger image runs alone."""

    def __init__(self, pixels: int) -> None:
        self._limit, self._held = pixels, 0
        self._changed = threading.Condition()
        self._turn = threading.Lock()  # small images must not overtake a large one for ever

    @contextlib.contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        with self._turn, self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + pixels <= self._limit)
            self._held += pixels
        try:
            yield
        finally:
            with self._changed:
                self._held -= pixels
                self._changed.notify_all()
