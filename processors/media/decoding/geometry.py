"""How a viewer turns and stretches an image's stored pixels, read from its metadata."""

import contextlib
from fractions import Fraction
from typing import NamedTuple

from PIL import Image
from PIL.ExifTags import Base as Tag

from foveate.processors.layout import Size
from foveate.processors.media.decoding import png, tiff
from foveate.processors.media.decoding.colour import ORIENTATIONS

# Outside this range, a pixel's width over its height is a rounding error or a wrong value.
_MIN_RATIO = 1.02
_MAX_RATIO = 4.2
_MIN_DPI = 50
_DEFAULT_DPI = {72, 96}  # what software writes when it does not know
_FAX_DPI = {(204, 98), (204, 196), (204, 391), (408, 391)}


class Geometry(NamedTuple):
    orientation: int  # the EXIF orientation that is still to be undone after loading
    upright_size: Size
    shown_size: Size  # upright, and with square pixels


def read_geometry(image: Image.Image) -> Geometry:
    """Decodes no pixels."""
    orientation = _orientation(image)
    width, height = image.size
    swaps = orientation >= 5
    if tiff.has_tags(image):  # Pillow turns it while loading, and removes the tag
        if image.tile:
            width = image.tag_v2[Tag.ImageWidth]
            height = image.tag_v2[Tag.ImageLength]
        else:
            swaps = False
        was_swapped = not image.tile and width != height == image.tag_v2[Tag.ImageWidth]
        orientation = 1
    else:
        was_swapped = False
    if swaps:
        width, height = height, width
    aspect = _pixel_aspect(image)
    if swaps or was_swapped:
        aspect = 1 / aspect
    return Geometry(orientation, (width, height), square_pixel_size((width, height), aspect))


def square_pixel_size(size: Size, aspect: float | Fraction | None) -> Size:
    """Stretches the coarser axis, to lose no detail. `aspect` is a pixel's width over height."""
    width, height = size
    if not aspect or not _MIN_RATIO <= max(aspect, 1 / aspect) <= _MAX_RATIO:
        return size
    return (round(width * aspect), height) if aspect > 1 else (width, round(height / aspect))


def _orientation(image: Image.Image) -> int:
    try:
        if image.format == "PNG" and (file := getattr(image, "fp", None)):
            for key, value in png.read_metadata(file).items():
                image.info.setdefault(key, value)
        # Call the base class's method: PNG's override decodes the pixels to find trailing EXIF.
        orientation = Image.Image.getexif(image).get(Tag.Orientation)
    except Exception:  # an image with damaged metadata is still usable
        return 1
    return orientation if isinstance(orientation, int) and orientation in ORIENTATIONS else 1


def _pixel_aspect(image: Image.Image) -> float:
    """A stored pixel's width over its height. It is 1 unless the metadata is credible."""
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        if density := _credible_density(image):
            across, down = map(float, density)
            return down / across or 1
    return 1


def _credible_density(image: Image.Image) -> tuple[float, float] | None:
    info = image.info
    # A photo has square pixels whatever its header says, and browsers show it so.
    is_photo = "jfif" in info and image.mode != "L"
    if "dpi" not in info:  # these have no unit, and so exist only to state the pixels' shape
        if "pixel_aspect_ratio" in info:
            width, height = info["pixel_aspect_ratio"]
            return height, width
        keys = () if is_photo else ("aspect", "resolution", "jfif_density")
        return next((info[key] for key in keys if key in info), None)
    x, y = map(float, info["dpi"])
    rounded = round(x), round(y)
    if rounded in _FAX_DPI or rounded[::-1] in _FAX_DPI:
        return x, y
    has_default = image.mode != "1" and not _DEFAULT_DPI.isdisjoint(rounded)
    return None if is_photo or has_default or min(rounded) < _MIN_DPI else (x, y)
