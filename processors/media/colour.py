"""Converts any Pillow mode or array dtype to 8-bit RGB. Transparency becomes white."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.processors.errors import RequestError

_CHANNELS = (1, 2, 3, 4)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        values = np.asarray(image)
        grey = _to_8_bits(values)
        if (transparent := image.info.get("transparency")) is not None:
            grey[values == transparent] = 255
        image = Image.fromarray(grey)
    elif image.has_transparency_data:
        unpremultiplied = image.convert("LA") if image.mode == "La" else image
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, unpremultiplied.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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


def array_to_rgb(array: NDArray[Any]) -> Image.Image:
    return to_rgb(Image.fromarray(_to_8_bits(array)))


def _to_8_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """If the dtype implies no range, full scale is the smallest of 1, 255 and 65535 that fits."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values.astype(np.uint8) * np.uint8(255)
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        full_scale = 65535
    else:
        low = values.min()
        high = values.max()
        if not (low >= 0 and high <= 65535):
            raise RequestError(
                f"The image's values run from {low} to {high}. Give plain pixels, from 0 to 1 or "
                "to 255: the model's own normalisation is applied for you."
            )
        scales = (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535)
        full_scale = next(scale for scale in scales if high <= scale)
    scaled = values.astype(np.float32)
    scaled *= 255 / full_scale
    return np.asarray(np.rint(scaled, out=scaled), dtype=np.uint8)
