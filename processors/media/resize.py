"""Pillow's resize, pixel for pixel, on the CPU's vector units. Pillow itself takes the rest."""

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

Reals = NDArray[np.float64]

_ONE = 2**22  # in the fixed-point weights
_NARROWEST = 32  # pixels: a row must fill a vector
_LONGEST = 2**15  # the weights and the work space grow with a side
_STRIP_PIXELS = 2**18  # copied out of a PIL image at once, so that they stay in the cache


def _cubic(x: Reals) -> Reals:
    """Keys' kernel, with a = -1/2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# Each has a radius, and a value for every distance within it.
_FILTERS: dict[int, tuple[int, Callable[[Reals], Reals]]] = {
    Image.Resampling.BILINEAR: (1, lambda x: 1 - x),
    Image.Resampling.BICUBIC: (2, _cubic),
    Image.Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize(source: Image.Image | Pixels, size: Size, method: Image.Resampling) -> Pixels:
    """`source` is 8-bit RGB."""
    width, height = _size_of(source)
    if (width, height) == size:
        return np.asarray(source)
    if cpu is None or method not in _FILTERS or not _is_usual((width, height), size):
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
        return np.asarray(image.resize(size, method))
    pixels = np.asarray(source) if width == size[0] else _across(source, size[0], method)
    if height == size[1]:
        return pixels
    resized = np.empty((size[1], size[0], 3), np.uint8)
    cpu.resample(np.ascontiguousarray(pixels), *_windows(height, size[1], method), resized, False)
    return resized


def centred(
    pixels: Pixels, canvas: Size, colour: Sequence[int], halve: Callable[[float], int] = math.floor
) -> Pixels:
    """On a canvas of that colour. Publishers differ in how they `halve` an odd margin."""
    height, width, _ = pixels.shape
    left, top = halve((canvas[0] - width) / 2), halve((canvas[1] - height) / 2)
    padded = np.full((1, canvas[0], 3), colour, np.uint8).repeat(canvas[1], axis=0)
    padded[top : top + height, left : left + width] = pixels
    return padded


def _is_usual(before: Size, after: Size) -> bool:
    """Each pass rounds, and where an image mostly loses height Pillow's releases differ in which
    comes first."""
    lost_width, lost_height = (old - new for old, new in zip(before, after, strict=True))
    is_tall = before[1] > 100 * before[0] or lost_height > max(2 * lost_width, 0)
    return after[0] >= _NARROWEST and max(*before, *after) <= _LONGEST and not is_tall


def _across(source: Image.Image | Pixels, width: int, method: Image.Resampling) -> Pixels:
    columns, rows = _size_of(source)
    windows, out = _windows(columns, width, method), np.empty((rows, width, 3), np.uint8)
    step = max(1, _STRIP_PIXELS // columns // 16) * 16
    for top in range(0, rows, step):
        end = min(top + step, rows)
        cpu.resample(_strip(source, top, end), *windows, out[top:end], True)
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
def _windows(before: int, after: int, method: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each new pixel of a line, the first old one that counts, and the weights from it on."""
    radius, value_at = _FILTERS[method]
    scale = before / after
    stretch = max(scale, 1)
    centres = (np.arange(after)[:, None] + 0.5) * scale
    taps = min(math.floor(2 * radius * stretch) + 1, before)
    starts = np.floor(centres - radius * stretch + 0.5).clip(0, before - taps)
    distances = np.abs(starts + np.arange(taps) - centres + 0.5) * (1 / stretch)
    weights = np.where(distances < radius, value_at(distances), 0)
    weights *= _ONE / weights.sum(axis=1, keepdims=True)
    rounded = np.trunc(weights + np.copysign(0.5, weights))
    return starts[:, 0].astype(np.int32), rounded.astype(np.int32)
