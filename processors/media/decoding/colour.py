"""Converts any Pillow mode or array dtype to upright 8-bit RGB. Transparency becomes white.

The work is done in blocks, so that only the source and the result are ever held whole.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.processors.cost import check_aborted
from foveate.processors.errors import RequestError
from foveate.processors.layout import Size

BLOCK_PIXELS = 2**19
_BLOCK_WIDTH = 4096
_CHANNELS = (1, 2, 3, 4)

Box = tuple[int, int, int, int]


class _Turn(NamedTuple):
    transpose: Image.Transpose | None
    mirrors_x: bool  # of the stored image
    mirrors_y: bool


# What undoes each EXIF orientation. Orientations 5 to 8 also swap width and height.
ORIENTATIONS = {
    1: _Turn(None, False, False),
    2: _Turn(Image.Transpose.FLIP_LEFT_RIGHT, True, False),
    3: _Turn(Image.Transpose.ROTATE_180, True, True),
    4: _Turn(Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: _Turn(Image.Transpose.TRANSPOSE, False, False),
    6: _Turn(Image.Transpose.ROTATE_270, False, True),
    7: _Turn(Image.Transpose.TRANSVERSE, True, True),
    8: _Turn(Image.Transpose.ROTATE_90, True, False),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleFormat:
    """What a file says about its grey samples, and Pillow's mode does not."""

    dtype: type[np.integer[Any]] | None = None  # if Pillow's mode has the wrong sign
    full_scale: int | None = None
    white_is_zero: bool = False


def to_rgb(image: Image.Image, orientation: int, samples: SampleFormat) -> Image.Image:
    """`image` is loaded. The result may share its pixels, but does not keep its decoder alive."""
    if image.mode == "RGB" and not image.has_transparency_data and orientation == 1:
        return image._new(image.im)

    def crop(box: Box) -> Image.Image:
        return image._new(image.im.crop(box))  # `crop` applies the application's limit on pixels

    # Pillow would clip the deep modes at 255.
    if not (image.mode.startswith("I") or image.mode == "F" or samples != SampleFormat()):
        return _assemble(image.size, lambda box: _on_white(crop(box)), orientation)

    def values(box: Box) -> NDArray[Any]:
        block = crop(box)
        array = np.asarray(block.convert("LA") if block.mode == "La" else block)
        return array.view(samples.dtype) if samples.dtype else array

    full_scale = samples.full_scale or find_full_scale(map(values, _boxes(image.size)))

    def convert(box: Box) -> Image.Image:
        stored = values(box)
        pixels = _to_8_bits(stored, full_scale).copy()
        grey = pixels if pixels.ndim == 2 else pixels[..., 0]
        if samples.white_is_zero:
            np.invert(grey, out=grey)
        if (transparent := image.info.get("transparency")) is not None:
            pixels[stored == transparent] = 255
        return _on_white(Image.fromarray(pixels))

    return _assemble(image.size, convert, orientation)


def channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """Validates the array, and returns a [height, width] or [height, width, channels] view."""
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)
    if not has_image_shape or array.dtype.kind not in "buif":
        raise RequestError(
            f"An array of {array.dtype} with shape {array.shape} is not an image: give numbers "
            "as [height, width] or [height, width, 3], and several images as a list."
        )
    return array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array


def array_to_rgb(array: NDArray[Any], white: int | None = None) -> Image.Image:
    """By default, the value of white is found from this array alone."""
    full_scale = white or find_full_scale([array])

    def convert(box: Box) -> Image.Image:
        left, top, right, bottom = box
        return _on_white(Image.fromarray(_to_8_bits(array[top:bottom, left:right], full_scale)))

    return _assemble((array.shape[1], array.shape[0]), convert, 1)


def _boxes(size: Size) -> Iterator[Box]:
    width, height = size
    rows = BLOCK_PIXELS // min(width, _BLOCK_WIDTH)
    for top in range(0, height, rows):
        for left in range(0, width, _BLOCK_WIDTH):
            yield left, top, min(left + _BLOCK_WIDTH, width), min(top + rows, height)


def _assemble(size: Size, convert: Callable[[Box], Image.Image], orientation: int) -> Image.Image:
    """Pastes each converted block of a stored image at its place in the upright image."""
    width, height = size
    turn = ORIENTATIONS[orientation]
    swaps = orientation >= 5
    upright = Image.new("RGB", (height, width) if swaps else size, None)
    for box in _boxes(size):
        check_aborted()
        left, top, right, bottom = box
        x = width - right if turn.mirrors_x else left
        y = height - bottom if turn.mirrors_y else top
        block = convert(box)
        turned = block if turn.transpose is None else block.transpose(turn.transpose)
        upright.paste(turned, (y, x) if swaps else (x, y))
    return upright


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        unpremultiplied = image.convert("LA") if image.mode == "La" else image
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, unpremultiplied.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def find_full_scale(blocks: Iterable[NDArray[Any]]) -> int:
    """The value of white. If the dtype implies none, it is the smallest usual one that fits."""
    extremes = []
    for block in blocks:
        dtype = block.dtype
        if dtype.kind == "b":
            return 1
        if dtype.kind == "u" and dtype.itemsize <= 2:
            return int(np.iinfo(dtype).max)
        extremes += [block.min(), block.max()]
    low = np.min(extremes)
    high = np.max(extremes).item()
    if low >= 0:
        if dtype.kind == "f":
            # Resampling and highlights overshoot white. The next scale would make them black.
            if scale := next((scale for scale in (1, 255, 65535) if high < 2 * scale), None):
                return scale
        elif high <= 65535:
            return 255 if high <= 255 else 65535
        elif dtype.kind == "u" and dtype.itemsize == 4:
            return 2**32 - 1
    raise RequestError(
        f"The image's values run from {low} to {high}. Give plain pixels, from 0 to 1 or "
        "to 255: the model's own normalisation is applied for you."
    )


def _to_8_bits(values: NDArray[Any], full_scale: int) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float32)
    scaled *= 255 / full_scale
    return np.asarray(np.rint(scaled, out=scaled).clip(max=255, out=scaled), dtype=np.uint8)
