"""The `size` option of Idefics3 and SmolVLM: the first resize of an image or a video's frame."""

from collections.abc import Mapping

from foveate.processors.errors import RequestError
from foveate.processors.families.base import count_option
from foveate.processors.layout import Size

LONGEST_EDGE_CAP = 4096  # as in the publisher's processor
_LARGEST_OPTION = 2**16


def requested_size(size: Size, wanted: object, max_edge: int = _LARGEST_OPTION) -> Size:
    """`max_edge` caps `longest_edge` before scaling, as the publisher does only for video."""
    if isinstance(wanted, Mapping) and set(wanted) == {"longest_edge"}:
        edge = count_option(wanted, "longest_edge", 1, _LARGEST_OPTION)
        return with_longest_edge(size, min(edge, max_edge))
    if isinstance(wanted, Mapping) and set(wanted) == {"width", "height"}:
        width, height = (count_option(wanted, k, 1, LONGEST_EDGE_CAP) for k in ("width", "height"))
        return width, height
    raise RequestError(
        f"size in mm_processor_kwargs must be like {{'longest_edge': 1024}}, not {wanted!r}."
    )


def with_longest_edge(size: Size, edge: int) -> Size:
    """Scales the longer side to `edge`. The shorter is made even, unless the cap applies."""
    width, height = _scaled(size, edge)
    if size[0] >= size[1]:
        height = max(height + height % 2, 1)
    else:
        width = max(width + width % 2, 1)
    if max(width, height) > LONGEST_EDGE_CAP:
        width, height = _scaled((width, height), LONGEST_EDGE_CAP)
    return max(width, 1), max(height, 1)


def _scaled(size: Size, edge: int) -> Size:
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if size[0] >= size[1] else (int(edge * aspect), edge)
