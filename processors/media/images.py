"""Opens an image from any source: reads its size from the header, and decodes it on demand."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import PREFIXES

from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Size
from foveate.processors.media import tiff
from foveate.processors.media.colour import SampleFormat, array_to_rgb, channels_last, to_rgb
from foveate.processors.media.decode_memory import decode_bytes, resize_bytes
from foveate.processors.media.formats import load, open_file
from foveate.processors.media.geometry import Geometry, read_geometry
from foveate.processors.media.sources import (
    BASE64_ADVICE,
    EncodedImage,
    ImageLimits,
    is_base64_image,
    resolve_source,
)

IMAGE_EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)

# A lock for each of the callers' images that is in use, by id. All engines in a process share them.
_USER_IMAGE_LOCKS: "WeakValueDictionary[int, threading.Lock]" = WeakValueDictionary()
_REGISTRY_LOCK = threading.Lock()


@dataclass(frozen=True, slots=True)
class OpenedImage:
    name: str  # for error messages
    size: Size  # upright, and with square pixels
    decode: Callable[[], Image.Image]  # returns RGB of that size
    decode_bytes: int  # the peak memory of decoding and resizing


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
        size = array.shape[1], array.shape[0]
        opened = OpenedImage("the array", size, lambda: array_to_rgb(array), resize_bytes(size))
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
    if opened.decode_bytes > limits.memory_bytes:
        raise RequestError(
            f"Cannot read {opened.name}: at {width}x{height}, decoding it takes "
            f"{opened.decode_bytes:,} bytes of memory, and the limit is {limits.memory_bytes:,}. "
            "Shrink it, save it as a PNG, or raise image_memory_bytes.",
            code=ErrorCode.IMAGE_TOO_LARGE,
        )
    return opened


def _from_pil(image: Image.Image) -> OpenedImage:
    name = "the image"
    # A lazily opened image can be in many prompts, and Pillow cannot load it in two threads.
    with _REGISTRY_LOCK:
        lock = _USER_IMAGE_LOCKS.setdefault(id(image), threading.Lock())
    with lock, _decoder_errors(name):
        geometry, memory = _read_header(image, name, 0)

    def decode() -> Image.Image:
        with lock, _decoder_errors(name):
            if tiff.has_tags(image):
                tiff.allocate(image)
            image.load()
            return _with_square_pixels(_upright_rgb(image, geometry), geometry)

    return OpenedImage(name, geometry.shown_size, decode, memory)


def _from_encoded(encoded: EncodedImage) -> OpenedImage:
    name = encoded.name
    with encoded.open() as file, _decoder_errors(name):
        file_bytes = file.seek(0, os.SEEK_END)
        geometry, memory = _read_header(_open(file, name), name, file_bytes)

    def decode() -> Image.Image:
        with encoded.open() as file, _decoder_errors(name):
            image = _open(file, name, with_pixels=True)
            if sorted(image.size) != sorted(geometry.upright_size):
                raise RequestError(f"{name} changed while it was read: try it again.")
            image = _upright_rgb(load(image), geometry)  # this frees the stored pixels
            return _with_square_pixels(image, geometry)

    return OpenedImage(name, geometry.shown_size, decode, memory)


def _open(file: BinaryIO, name: str, with_pixels: bool = False) -> Image.Image:
    file.seek(0)
    if (image := open_file(file, with_pixels)) is not None:
        return image
    file.seek(0)
    start = file.read(64)
    if start.startswith(b"%PDF"):
        raise _invalid_image(name, "it is a PDF. Render its pages as images first.")
    if start.startswith(tuple(PREFIXES)):
        raise _invalid_image(
            name,
            "it is a TIFF with a damaged header, or with samples that cannot be read, such as "
            "floating-point colour. Save it as 8-bit or 16-bit grey or RGB.",
        )
    if is_base64_image(start.decode("latin-1")):
        raise _invalid_image(name, f"it is base64 text. Decode it. {BASE64_ADVICE}")
    raise _invalid_image(
        name,
        "it is not a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF image, or its header is "
        "damaged. Convert it to one of these.",
    )


def _read_header(image: Image.Image, name: str, file_bytes: int) -> tuple[Geometry, int]:
    """The image's geometry, and the memory that decoding it takes."""
    if tiff.has_tags(image) and (pages := tiff.count_pages(image)) > 1:
        raise _invalid_image(
            name,
            f"it is a TIFF of {pages} pages. Give each page as an image, "
            "such as [page.copy() for page in PIL.ImageSequence.Iterator(tiff)].",
        )
    geometry = read_geometry(image)
    return geometry, decode_bytes(image, geometry, file_bytes)


def _upright_rgb(image: Image.Image, geometry: Geometry) -> Image.Image:
    samples = tiff.sample_format(image) if tiff.has_tags(image) else SampleFormat()
    return to_rgb(image, geometry.orientation, samples)


def _with_square_pixels(image: Image.Image, geometry: Geometry) -> Image.Image:
    if geometry.shown_size == geometry.upright_size:
        return image
    return image.resize(geometry.shown_size, Image.Resampling.BICUBIC)


@contextlib.contextmanager
def _decoder_errors(name: str) -> Iterator[None]:
    """Converts a decoder's exception to a `RequestError`."""
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError as error:  # a GIF frame that is larger than its canvas
        raise RequestError(
            f"Cannot decode {name} ({error}): shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS.",
            code=ErrorCode.IMAGE_TOO_LARGE,
        ) from None
    except Exception as error:  # each decoder raises different types
        raise RequestError(
            f"Cannot decode {name} ({str(error).strip() or type(error).__name__}): it is damaged, "
            "cut off or already closed. Copy, save or open it again.",
            code=ErrorCode.INVALID_IMAGE,
        ) from None


def _invalid_image(name: str, reason: str) -> RequestError:
    return RequestError(f"Cannot read {name}: {reason}", code=ErrorCode.INVALID_IMAGE)
