"""Opens an image from any source: reads its size from the header, and decodes it on demand."""

import contextlib
import functools
import hashlib
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import PREFIXES

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Size
from foveate.processors.media.decoding import tiff
from foveate.processors.media.decoding.colour import (
    SampleFormat,
    array_to_rgb,
    channels_last,
    to_rgb,
)
from foveate.processors.media.decoding.formats import load, open_file
from foveate.processors.media.decoding.geometry import Geometry, read_geometry
from foveate.processors.media.decoding.memory import decode_bytes, resize_bytes
from foveate.processors.media.decoding.tiff_pages import page_offsets
from foveate.processors.media.pages import (
    Page,
    PageSizer,
    count_pages,
    document_format,
    render_size,
)
from foveate.processors.media.pdf import reader as pdf_reader
from foveate.processors.media.sources import (
    BASE64_ADVICE,
    EncodedImage,
    ImageLimits,
    is_base64_image,
    is_file,
    resolve_source,
    unwrap,
)
from foveate.processors.media.video_formats import SIGNATURE_BYTES, has_video_signature

IMAGE_EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png"}
    | {".tif", ".tiff", ".webp"}
)
_MAX_HASHED_PIXELS = 2**21  # hashing more decoded pixels takes as long as resizing them
_REDUCING_GAP = 2  # the decoder's filter is crude, so the model's own does the last halving

# A lock for each of the callers' images that is in use, by id. All engines in a process share them.
_USER_IMAGE_LOCKS: "WeakValueDictionary[int, threading.Lock]" = WeakValueDictionary()
_REGISTRY_LOCK = threading.Lock()


@dataclass(frozen=True, slots=True)
class OpenedImage:
    name: str  # for error messages
    size: Size  # upright, and with square pixels
    decode: Callable[[], Image.Image]  # returns RGB of that size
    decode_bytes: int  # the peak memory of decoding and resizing
    read_text: Callable[[], str] = str  # returns the text layer of a PDF's page
    content_key: Callable[[], Hashable] = lambda: None  # None if it is not worth caching
    # Like `decode`, but quicker: the result may be smaller, if it will be resized to this size.
    decode_reduced: Callable[[Size], Image.Image] | None = None


def open_image(source: object, limits: ImageLimits, sizer: PageSizer | None = None) -> OpenedImage:
    """Decodes only the header. `source` is a PIL image, array, bytes, path, URL or `Page`."""
    source = unwrap(source)
    if isinstance(source, Page):
        opened = _from_page(source, limits, sizer)
    elif isinstance(source, Image.Image):
        opened = _keyed_by_pixels(_from_pil(source))
    elif is_file(source):
        opened = _from_file(resolve_source(source, limits), limits, sizer)
    elif hasattr(source, "__array__"):
        with _decoder_errors("the array"):
            array = channels_last(np.asarray(source))
        size = array.shape[1], array.shape[0]
        opened = OpenedImage("the array", size, lambda: array_to_rgb(array), resize_bytes(size))
        opened = _keyed_by_pixels(opened)
    else:
        raise RequestError(
            f"An image must be a PIL image, an array, bytes, a path or a URL, not "
            f"{'null' if source is None else type(source).__name__}."
        )
    width, height = opened.size
    shrink = "Lower dpi" if isinstance(source, Page) and source.dpi else "Shrink it"
    if width < 1 or height < 1:
        raise _invalid_image(opened.name, f"it is {width}x{height}, and so has no pixels.")
    if width * height > limits.max_pixels:
        raise RequestError(
            f"Cannot read {opened.name}: {width}x{height} is over the limit of "
            f"{limits.max_pixels:,} pixels. {shrink}, or raise max_image_pixels.",
            code=ErrorCode.IMAGE_TOO_LARGE,
        )
    if opened.decode_bytes > limits.memory_bytes:
        raise RequestError(
            f"Cannot read {opened.name}: at {width}x{height}, decoding it takes "
            f"{opened.decode_bytes:,} bytes of memory, and the limit is {limits.memory_bytes:,}. "
            f"{shrink}, save it as a PNG, or raise image_memory_bytes.",
            code=ErrorCode.IMAGE_TOO_LARGE,
        )
    return opened


def _keyed_by_pixels(opened: OpenedImage) -> OpenedImage:
    """The caller may have changed an image in place, so only its pixels identify it."""

    @functools.cache
    def content_key() -> Hashable:
        cost.charge(4 * math.prod(opened.size) * cost.SECONDS_PER_HASHED_BYTE)
        return opened.size, hashlib.sha256(opened.decode().tobytes()).digest()

    is_small = math.prod(opened.size) <= _MAX_HASHED_PIXELS
    return replace(opened, content_key=content_key) if is_small else opened


def _keyed_by_file(file: EncodedImage) -> Callable[[], Hashable]:
    """The key changes if a file on disk does, and is hashed only once while it does not."""

    @functools.cache
    def digest_of(_version: Hashable) -> bytes:
        cost.charge(file.size() * cost.SECONDS_PER_HASHED_BYTE)
        return file.digest()

    return lambda: digest_of(None if isinstance(file.content, bytes) else file.version())


def _keyed_by_page(file: EncodedImage, *page: object) -> Callable[[], Hashable]:
    """A document is not hashed for each of its pages."""
    return lambda: (file.version(), *page)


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


def _from_file(file: EncodedImage, limits: ImageLimits, sizer: PageSizer | None) -> OpenedImage:
    if (kind := document_format(file)) is None:
        return _from_encoded(file, file.name)
    if (count := count_pages(file, limits)) > 1:
        raise _invalid_image(file.name, f"it is a {kind} of {count} pages. Give one page.")
    return _from_page(Page(file, 1), limits, sizer)


def _from_page(page: Page, limits: ImageLimits, sizer: PageSizer | None) -> OpenedImage:
    file = resolve_source(page.document, limits)
    number = int(page.number)
    kind = document_format(file)
    document = pdf_reader.Pdf(file, limits) if kind == "PDF" else None
    count = document.count_pages() if document else count_pages(file, limits)
    if number > count:
        raise RequestError(f"There is no page {number} in {file.name}, whose last is {count}.")
    name = pdf_reader.page_name(file, number)
    if document is None:
        offsets = page_offsets(file) if kind == "TIFF" else []
        directory = offsets[number - 1] if offsets else None
        return _from_encoded(file, name if count > 1 else file.name, directory)
    points = document.points(number)
    if not 0 < math.prod(points) < math.inf:
        raise _invalid_image(name, "its size is damaged. Export the PDF again.")
    size = render_size(points, page.dpi, sizer)
    # The subprocess's bitmap, its copy here, and the image.
    memory = max(3 * pdf_reader.BITMAP_BYTES * math.prod(size), resize_bytes(size))
    return OpenedImage(
        name,
        size,
        lambda: document.render(number, size),
        memory,
        lambda: document.text(number),
        _keyed_by_page(file, number, size),
    )


def _from_encoded(encoded: EncodedImage, name: str, directory: int | None = None) -> OpenedImage:
    with encoded.open() as file, _decoder_errors(name):
        file_bytes = file.seek(0, os.SEEK_END)
        header = _open(file, name, directory)
        if isinstance(header, tiff.TiffPage):
            file_bytes = min(file_bytes, header.stored_bytes or file_bytes)
        geometry, memory = _read_header(header, name, file_bytes)

    def decode(least: Size | None = None) -> Image.Image:
        with encoded.open() as file, _decoder_errors(name):
            image = _open(file, name, directory, with_pixels=True)
            if sorted(image.size) != sorted(geometry.upright_size):
                raise RequestError(f"{name} changed while it was read: try it again.")
            if least:
                _reduce(image, least[::-1] if geometry.orientation >= 5 else least)
            image = _upright_rgb(load(image), geometry)  # this frees the stored pixels
            return _with_square_pixels(image, geometry)

    can_reduce = isinstance(header, JpegImageFile) and geometry.shown_size == geometry.upright_size
    return OpenedImage(
        name,
        geometry.shown_size,
        decode,
        memory,
        content_key=_keyed_by_page(encoded, directory) if directory else _keyed_by_file(encoded),
        decode_reduced=decode if can_reduce else None,
    )


def _reduce(jpeg: Image.Image, least: Size) -> None:
    """Only by a factor that divides both sides: a part of a pixel would shift the picture."""
    for factor in (8, 4, 2):
        sides = zip(jpeg.size, least, strict=True)
        if all(side % factor == 0 and side >= factor * _REDUCING_GAP * n for side, n in sides):
            jpeg.draft(None, (jpeg.width // factor, jpeg.height // factor))
            return


def _open(
    file: BinaryIO, name: str, directory: int | None, with_pixels: bool = False
) -> Image.Image:
    file.seek(0)
    if (image := open_file(file, with_pixels, directory)) is not None:
        return image
    file.seek(0)
    start = file.read(SIGNATURE_BYTES)
    if has_video_signature(start):
        raise _invalid_image(
            name, "it is a video. Give it as a video_url part, or as multi_modal_data's 'video'."
        )
    if start.startswith(tuple(PREFIXES)):
        raise _invalid_image(
            name,
            "it is a TIFF with a damaged header, or with samples that cannot be read, such as "
            "floating-point colour. Save it as 8-bit or 16-bit grey or RGB.",
        )
    if is_base64_image(start[:64].decode("latin-1")):
        raise _invalid_image(name, f"it is base64 text. Decode it. {BASE64_ADVICE}")
    raise _invalid_image(
        name,
        "it is not a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF image or a PDF, or its header "
        "is damaged. Convert it to one of these.",
    )


def _read_header(image: Image.Image, name: str, file_bytes: int) -> tuple[Geometry, int]:
    """The image's geometry, and the memory that decoding it takes."""
    if tiff.has_tags(image) and (pages := tiff.count_pages(image)) > 1:
        raise _invalid_image(
            name,
            f"it is a TIFF of {pages} pages. Give its path or bytes, or each page as an image, "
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
