"""SIMD resizes that equal Pillow's, for images, and torchvision's, for video, exactly."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.processors.layout import Pixels, Size

try:
    from foveate.models.kernels.cpu import ops as cpu
except ImportError:  # the extension is not built
    cpu = None  # type: ignore[assignment]

Floats = NDArray[np.float64]

_WEIGHT_BITS = 22
_MIN_WIDTH = 32  # a row of pixels must fill a SIMD vector
_MAX_SIDE = 2**15  # the weights and the workspace grow with the side's length
_STRIP_PIXELS = 2**18  # copied from a PIL image at a time, so that they fit the CPU cache


def _cubic(x: Floats) -> Floats:
    """Keys' kernel, with a = -1/2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# Each filter's radius, and its kernel as a function of distance.
_FILTERS: dict[int, tuple[int, Callable[[Floats], Floats]]] = {
    Image.Resampling.BILINEAR: (1, lambda x: 1 - x),
    Image.Resampling.BICUBIC: (2, _cubic),
    Image.Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize(source: Image.Image | Pixels, size: Size, method: Image.Resampling) -> Pixels:
    """`source` is 8-bit RGB."""
    width, height = _size_of(source)
    if (width, height) == size:
        return np.asarray(source)
    if cpu is None or method not in _FILTERS or not _kernel_supports((width, height), size):
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
        return np.asarray(image.resize(size, method))
    pixels = np.asarray(source) if width == size[0] else _resize_width(source, size[0], method)
    if height == size[1]:
        return pixels
    resized = np.empty((size[1], size[0], 3), np.uint8)
    cpu.resample(
        np.ascontiguousarray(pixels), *_filter_weights(height, size[1], method), resized, False
    )
    return resized


def resize_frame(pixels: Pixels, size: Size, method: Image.Resampling) -> Pixels:
    """As transformers resizes video, with torchvision: Pillow's filters, but 16-bit weights."""
    for axis, length in ((1, size[0]), (0, size[1])):
        if pixels.shape[axis] != length:
            weights = _filter_weights(pixels.shape[axis], length, method, is_narrow=True)
            pixels = _resample(np.ascontiguousarray(pixels), *weights, axis)
    return pixels


def _resample(
    pixels: Pixels, starts: NDArray[np.int32], weights: NDArray[np.int32], axis: int
) -> Pixels:
    rows, columns, _ = pixels.shape
    shape = (rows, len(starts), 3) if axis else (len(starts), columns, 3)
    if cpu is not None and shape[1] >= _MIN_WIDTH and max(*shape, rows, columns) <= _MAX_SIDE:
        out = np.empty(shape, np.uint8)
        cpu.resample(pixels, starts, weights, out, bool(axis))
        return out
    sums = np.full(shape, 1 << (_WEIGHT_BITS - 1), np.int32)
    for tap, column in enumerate(weights.T):
        sums += pixels.take(starts + tap, axis) * column.reshape((-1, 1) if axis else (-1, 1, 1))
    return (sums >> _WEIGHT_BITS).clip(0, 255).astype(np.uint8)


def pad_centred(
    pixels: Pixels,
    canvas: Size,
    colour: Sequence[int],
    round_margin: Callable[[float], int] = math.floor,
) -> Pixels:
    """Centres the pixels on a canvas. Publishers differ in how they round an odd margin."""
    height, width, _ = pixels.shape
    left = round_margin((canvas[0] - width) / 2)
    top = round_margin((canvas[1] - height) / 2)
    padded = np.full((1, canvas[0], 3), colour, np.uint8).repeat(canvas[1], axis=0)
    padded[top : top + height, left : left + width] = pixels
    return padded


def _kernel_supports(before: Size, after: Size) -> bool:
    """Whether the SIMD kernel handles this resize.

    Each of the two passes rounds, so their order affects the result. For an image that mostly loses
    height, Pillow's releases differ in that order.
    """
    lost_width, lost_height = (old - new for old, new in zip(before, after, strict=True))
    is_tall = before[1] > 100 * before[0] or lost_height > max(2 * lost_width, 0)
    return after[0] >= _MIN_WIDTH and max(*before, *after) <= _MAX_SIDE and not is_tall


def _resize_width(source: Image.Image | Pixels, width: int, method: Image.Resampling) -> Pixels:
    columns, rows = _size_of(source)
    weights = _filter_weights(columns, width, method)
    out = np.empty((rows, width, 3), np.uint8)
    step = max(1, _STRIP_PIXELS // columns // 16) * 16
    for top in range(0, rows, step):
        end = min(top + step, rows)
        cpu.resample(_strip(source, top, end), *weights, out[top:end], True)
    return out


def _size_of(source: Image.Image | Pixels) -> Size:
    return source.size if isinstance(source, Image.Image) else (source.shape[1], source.shape[0])


def _strip(source: Image.Image | Pixels, top: int, end: int) -> Pixels:
    if isinstance(source, Image.Image):
        strip = Image.new("RGB", (source.width, end - top), None)
        strip.paste(source, (0, -top))  # `crop` would apply the application's limit on pixels
        return np.asarray(strip)
    return np.ascontiguousarray(source[top:end])


@functools.lru_cache(maxsize=16)
def _filter_weights(
    before: int, after: int, method: int, is_narrow: bool = False
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each output pixel: the index of its first input pixel, and the fixed-point weights."""
    radius, kernel = _FILTERS[method]
    scale = before / after
    stretch = max(scale, 1)
    centres = (np.arange(after)[:, None] + 0.5) * scale
    taps = min(math.floor(2 * radius * stretch) + 1, before)
    starts = np.floor(centres - radius * stretch + 0.5).clip(0, before - taps)
    distances = np.abs(starts + np.arange(taps) - centres + 0.5) * (1 / stretch)
    weights = np.where(distances < radius, kernel(distances), 0)
    sums = weights.sum(axis=1, keepdims=True)
    bits = _WEIGHT_BITS
    while is_narrow and int(0.5 + (weights / sums).max() * 2**bits) >= 2**15:
        bits -= 1
    weights *= 2**bits / sums
    rounded = np.trunc(weights + np.copysign(0.5, weights)) * 2 ** (_WEIGHT_BITS - bits)
    return starts[:, 0].astype(np.int32), rounded.astype(np.int32)
