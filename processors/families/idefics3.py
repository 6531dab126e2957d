"""Idefics3, SmolVLM and SmolVLM2: tiles, each after a position token, then an overview tile."""

import math
from collections.abc import Iterator

from PIL import Image

from foveate.models.families.idefics3 import Idefics3Config
from foveate.processors.families.base import (
    FamilyProcessor,
    Options,
    class_names,
    flag_option,
    resampling_filter,
    sequential_plan,
)
from foveate.processors.families.idefics3_size import requested_size, with_longest_edge
from foveate.processors.families.smolvlm_video import SmolVlmVideoProcessor
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid, cut_grid
from foveate.processors.media.resize import resize

_BORDER = "<fake_token_around_image>"


class Idefics3Processor(FamilyProcessor[Idefics3Config]):
    end_tokens = ("<end_of_utterance>",)
    option_names = ("do_image_splitting", "size")
    fallback_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}:"
        "{{ ' ' if m.content[0].type == 'text' }}"
        "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}"
        "{% endfor %}{{ '<end_of_utterance>\\n' }}{% endfor %}"
        "{{ 'Assistant:' if add_generation_prompt }}"
    )

    def read_settings(self) -> None:
        if self._checkpoint.config.values.get("model_type") == "smolvlm":
            self.video_class = SmolVlmVideoProcessor
        stored = self._checkpoint.image_processor_config()
        stored.section("max_image_size").expect(longest_edge=self._tile_size)
        self._split = stored.get("do_image_splitting", True)
        self._resize = stored.get("do_resize", True)
        self._size = stored.get("size", {"longest_edge": 4 * 364})
        self._filter = resampling_filter(stored, Image.Resampling.LANCZOS)
        names = class_names("Idefics3ImageProcessor", "SmolVLMImageProcessor")
        stored.expect_any("image_processor_type", *names)
        stored.ignore("default_to_square", "do_pad", "return_row_col_info", "video_sampling")
        # The number of image tokens is the layout's length.
        self._checkpoint.read("processor_config.json", required=False).ignore("image_seq_len")

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        resized = size
        if self._resize or "size" in options:
            resized = requested_size(size, options.get("size", self._size))
        if flag_option(options, "do_image_splitting", self._split):
            yield self._split_plan(resized)
            for tiles in range(math.ceil(max(resized) / self._tile_size) - 1, 1, -1):
                yield self._split_plan(with_longest_edge(size, tiles * self._tile_size))
        yield sequential_plan([], self._config.rows_per_tile, (resized,))

    def page_size(self, size: Size, image_count: int, options: Options) -> Size:
        return next(self.candidate_plans(size, image_count, options)).resizes[0]

    def _split_plan(self, size: Size) -> ImagePlan:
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
        grid = TileGrid(rows, columns)
        # Each resize rounds to 8 bits, so matching the publisher's pixels takes both steps.
        return sequential_plan([grid], self._config.rows_per_tile, (size, grid.canvas(tile)))

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        pixels = resize(image, plan.resizes[0], self._filter)
        for size in plan.resizes[1:]:
            pixels = resize(pixels, size, self._filter)
        tiles = cut_grid(pixels, self._tile_size) if plan.grids else []
        return [*tiles, resize(pixels, self._one_tile, self._filter)]

    def token_count(self, plan: ImagePlan) -> int:
        return len(self.image_token_ids(plan))

    def image_token_ids(self, plan: ImagePlan) -> list[int]:
        tile = self.image_token * self._config.rows_per_tile
        lines = [
            "".join(f"{_BORDER}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(grid.columns))
            for grid in plan.grids
            for y in range(grid.rows)
        ]
        overview = f"{_BORDER}<global-img>{tile}{_BORDER}"
        text = "\n".join([*lines, "", overview]) if lines else overview
        return self.tokenizer.encode(text, add_special_tokens=False)
