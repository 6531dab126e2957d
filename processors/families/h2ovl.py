"""H2O-VL: the image is stretched to a grid of tiles. A single image also gets a second grid."""

from collections.abc import Iterator, Sequence

from PIL import Image

from foveate.models.families.h2ovl import H2oVlConfig
from foveate.processors.chat import AsText
from foveate.processors.families.base import (
    MAX_TILES,
    FamilyProcessor,
    Options,
    count_option,
    flag_option,
    sequential_plan,
)
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid, cut_grid
from foveate.processors.media.resize import resize

_SINGLE_TILE = TileGrid(1, 1)
_MIN_SECOND_GRID_TILES = 3


class H2oVlProcessor(FamilyProcessor[H2oVlConfig]):
    image_token = "<IMG_CONTEXT>"
    end_tokens = ("<|end|>",)
    option_names = ("max_dynamic_patch", "use_msac")
    format_messages = AsText("<image>\n")
    fallback_template = (
        "{% for m in messages %}"
        "{{ raise_exception('this model has no system role') if m.role == 'system' }}"
        "{{ '<|prompt|>' if m.role == 'user' else '<|answer|>' }}{{ m.content | trim }}<|end|>"
        "{% endfor %}{{ '<|answer|>' if add_generation_prompt }}"
    )
    tokenizer_as_stored = True

    def read_settings(self) -> None:
        self._checkpoint.config.expect(
            use_thumbnail=True, dynamic_image_size=True, min_dynamic_patch=1
        )
        self._checkpoint.config.assume(template="h2ogpt2")
        # The publisher's code uses these only in training, or not at all.
        self._checkpoint.config.ignore("pad2square")
        self._checkpoint.read("preprocessor_config.json", required=False).ignore("*")
        self._max_tiles = self._checkpoint.config.size("max_dynamic_patch", 6)
        self._multi_scale = self._checkpoint.config.get("use_msac", False)

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        max_tiles = count_option(options, "max_dynamic_patch", self._max_tiles, MAX_TILES)
        multi_scale = flag_option(options, "use_msac", self._multi_scale) and image_count == 1
        grid = self._closest_grid(size, _grids(1, max_tiles))
        if multi_scale:
            non_divisors = [
                other
                for other in _grids(_MIN_SECOND_GRID_TILES, max_tiles)
                if grid.columns % other.columns and grid.rows % other.rows
            ]
            if non_divisors:
                second_grid = self._closest_grid(size, non_divisors)
                yield sequential_plan([second_grid, grid], self._config.rows_per_tile)
        yield sequential_plan([grid], self._config.rows_per_tile)
        while grid != _SINGLE_TILE:
            grid = self._closest_grid(size, _grids(1, grid.rows * grid.columns - 1))
            yield sequential_plan([grid], self._config.rows_per_tile)

    def _closest_grid(self, size: Size, grids: Sequence[TileGrid]) -> TileGrid:
        """The grid with the nearest aspect ratio.

        A later grid wins a tie if the image has more than half as many pixels as that grid.
        """
        width, height = size
        gaps = {grid: abs(width / height - grid.columns / grid.rows) for grid in grids}
        least_gap = min(gaps.values())
        nearest = [grid for grid, gap in gaps.items() if gap == least_gap]
        half_filled = [
            grid
            for grid in nearest
            if 2 * width * height > self._tile_size**2 * grid.columns * grid.rows
        ]
        return half_filled[-1] if half_filled else nearest[0]

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        stretched = (
            resize(image, grid.canvas(self._tile_size), Image.Resampling.BICUBIC)
            for grid in (*plan.grids, _SINGLE_TILE)
        )
        return [tile for pixels in stretched for tile in cut_grid(pixels, self._tile_size)]

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The tag is ordinary text to the tokenizer, which could merge it with its neighbours.
        text = self.image_tag.sub(f"<img>{self.image_token}</img>", text)
        return self.tokenizer.encode(text, add_special_tokens)


def _grids(min_tiles: int, max_tiles: int) -> list[TileGrid]:
    """All grids whose tile count is in this range, by ascending count."""
    return [
        TileGrid(count // columns, columns)
        for count in range(min_tiles, max_tiles + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    ]
