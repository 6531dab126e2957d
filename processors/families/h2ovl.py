"""H2O-VL: the image is stretched to a grid of tiles. A single image also gets a second grid."""

from collections.abc import Iterator

from foveate.processors.chat.template import AsText
from foveate.processors.families.base import (
    MAX_TILES,
    Options,
    count_option,
    flag_option,
    sequential_plan,
)
from foveate.processors.families.internvl import StretchedGridProcessor, grids_between
from foveate.processors.layout import ImagePlan, Size

_MIN_SECOND_GRID_TILES = 3


class H2oVlProcessor(StretchedGridProcessor):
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
        grid = self._closest_grid(size, grids_between(1, max_tiles))
        if multi_scale:
            non_divisors = [
                other
                for other in grids_between(_MIN_SECOND_GRID_TILES, max_tiles)
                if grid.columns % other.columns and grid.rows % other.rows
            ]
            if non_divisors:
                second_grid = self._closest_grid(size, non_divisors)
                yield sequential_plan([second_grid, grid], self._config.rows_per_tile)
        yield from self._plans_from(size, grid)
