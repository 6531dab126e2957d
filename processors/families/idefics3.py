"""Idefics3 and SmolVLM: a grid of tiles, each after a position token, then an overview tile."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from foveate.models.families.idefics3 import Idefics3Config
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.errors import RequestError
from foveate.processors.families.base import FamilyProcessor, count_option, flag_option
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid, cut_grid, tiles_in_order
from foveate.processors.media.resize import resize

_LONGEST_EDGE_CAP = 4096  # as in the publisher's processor
_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Idefics3Plan(ImagePlan):
    # Each resize rounds to 8 bits, so matching the publisher's pixels takes all of these steps.
    resizes: tuple[Size, ...]
    rows: int  # of tiles; 0 if there is only the overview
    columns: int


class Idefics3Processor(FamilyProcessor[Idefics3Plan]):
    end_tokens = ("<end_of_utterance>",)
    option_names = ("do_image_splitting", "size")
    fallback_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}:"
        "{{ ' ' if m.content[0].type == 'text' }}"
        "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}"
        "{% endfor %}{{ '<end_of_utterance>\\n' }}{% endfor %}"
        "{{ 'Assistant:' if add_generation_prompt }}"
    )

    def __init__(self, checkpoint: Checkpoint, config: Idefics3Config) -> None:
        super().__init__(checkpoint, config)
        stored = checkpoint.image_processor_config()
        self._rows_per_tile = config.rows_per_tile
        stored.section("max_image_size").expect(longest_edge=self._tile_size)
        self._split = stored.get("do_image_splitting", True)
        self._resize = stored.get("do_resize", True)
        self._size = stored.get("size", {"longest_edge": 4 * 364})
        self._filter = Image.Resampling(stored.get("resample", 1))

    def plans(
        self, size: Size, image_count: int, options: Mapping[str, Any]
    ) -> Iterator[Idefics3Plan]:
        split = flag_option(options, "do_image_splitting", self._split)
        resized = size
        if self._resize or "size" in options:
            resized = _resized(size, options.get("size", self._size))
        if split:
            yield self._split_plan(resized)
            for tiles in range(math.ceil(max(resized) / self._tile_size) - 1, 1, -1):
                yield self._split_plan(_with_longest_edge(size, tiles * self._tile_size))
        yield self._plan((resized,), 0, 0)

    def _split_plan(self, size: Size) -> Idefics3Plan:
        """Rounds the longer side up to whole tiles, then scales and rounds up the shorter side."""
        tile = self._tile_size
        width, height = size
        aspect = width / height
        if width >= height:
            columns = math.ceil(width / tile)
            rows = max(1, math.ceil(int(columns * tile / aspect) / tile))
        else:
            rows = math.ceil(height / tile)
            columns = max(1, math.ceil(int(rows * tile * aspect) / tile))
        resizes = (size, (columns * tile, rows * tile))
        return self._plan(resizes, *((rows, columns) if rows * columns > 1 else (0, 0)))

    def _plan(self, resizes: tuple[Size, ...], rows: int, columns: int) -> Idefics3Plan:
        count = rows * columns + 1
        return Idefics3Plan(
            tile_rows=(self._rows_per_tile,) * count,
            layout=tiles_in_order(count, self._rows_per_tile),
            resizes=resizes,
            rows=rows,
            columns=columns,
        )

    def grids(self, size: Size, plan: Idefics3Plan) -> list[TileGrid]:
        return [TileGrid(plan.rows, plan.columns)] if plan.rows else []

    def cut(self, image: Image.Image, plan: Idefics3Plan) -> list[Pixels]:
        pixels = resize(image, plan.resizes[0], self._filter)
        for size in plan.resizes[1:]:
            pixels = resize(pixels, size, self._filter)
        tiles = cut_grid(pixels, self._tile_size) if plan.rows else []
        return [*tiles, resize(pixels, (self._tile_size,) * 2, self._filter)]

    def token_count(self, plan: Idefics3Plan) -> int:
        return len(self.image_token_ids(plan))

    def image_token_ids(self, plan: Idefics3Plan) -> list[int]:
        tile = self.image_token * self._rows_per_tile
        lines = [
            "".join(f"{_BORDER}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(plan.columns)) + "\n"
            for y in range(plan.rows)
        ]
        text = "\n".join(["".join(lines)] * bool(lines) + [f"{_BORDER}<global-img>{tile}{_BORDER}"])
        return self.tokenizer.encode(text, add_special_tokens=False)


def _resized(size: Size, wanted: object) -> Size:
    if isinstance(wanted, Mapping) and set(wanted) == {"longest_edge"}:
        return _with_longest_edge(size, count_option(wanted, "longest_edge", 1, 2**16))
    if isinstance(wanted, Mapping) and set(wanted) == {"width", "height"}:
        width, height = (count_option(wanted, k, 1, _LONGEST_EDGE_CAP) for k in ("width", "height"))
        return width, height
    raise RequestError(
        f"size in mm_processor_kwargs must be like {{'longest_edge': 1024}}, not {wanted!r}."
    )


def _with_longest_edge(size: Size, edge: int) -> Size:
    """Scales the longer side to `edge`. The shorter is made even, unless the cap applies."""
    width, height = _scaled(size, edge)
    if size[0] >= size[1]:
        height = max(height + height % 2, 1)
    else:
        width = max(width + width % 2, 1)
    if max(width, height) > _LONGEST_EDGE_CAP:
        width, height = _scaled((width, height), _LONGEST_EDGE_CAP)
    return max(width, 1), max(height, 1)


def _scaled(size: Size, edge: int) -> Size:
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if size[0] >= size[1] else (int(edge * aspect), edge)
