"""The size to render a page at for the transformers backend, from the processor's settings."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from foveate.processors.layout import Size
from foveate.processors.media.pages import scaled

_MAX_EDGE = 2**14  # a larger `longest_edge` is an area, as in Qwen-VL
# With any of these, `size` is only that of one tile.
_TILING = ("crop_to_patches", "do_image_splitting", "do_pan_and_scan", "max_patches", "num_crops")


def page_size(image_processor: Any, options: Mapping[str, Any], size: Size) -> Size:
    """Returns `size`, the default, unless the settings tell what the processor resizes to."""
    settings = {**getattr(image_processor, "__dict__", {}), **options}
    # The processor reports invalid options itself, when it runs.
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        if (scale := _scale(settings, size)) > 0:
            return scaled(size, scale)
    return size


def _scale(settings: Mapping[str, Any], size: Size) -> float:
    width, height = size
    target = {name: value for name, value in dict(settings.get("size") or {}).items() if value}
    longest = target.get("longest_edge", 0)
    if canvases := settings.get("image_grid_pinpoints"):
        return float(max(min(across / width, down / height) for down, across in canvases))
    if settings.get("max_pixels") or longest > _MAX_EDGE:
        most = settings.get("max_pixels") or longest
        least = settings.get("min_pixels") or target.get("shortest_edge", 0)
        return math.sqrt(min(max(width * height, least), most) / (width * height))
    if target.keys() == {"longest_edge"}:
        return float(longest / max(size))
    if any(map(settings.get, _TILING)) or any("tile" in name for name in settings):
        return 1
    if target.keys() == {"width", "height"}:
        return float(max(target["width"] / width, target["height"] / height))
    if target.keys() == {"shortest_edge"}:
        return float(target["shortest_edge"] / min(size))
    return 1
