"""InternVL: the image is stretched to a grid of tiles, which a thumbnail follows."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from PIL import Image

from foveate.models.families.internvl import InternVlConfig
from foveate.processors.chat.template import AsText, stored_template
from foveate.processors.errors import RequestError
from foveate.processors.families.base import (
    MAX_TILES,
    FamilyProcessor,
    Options,
    class_names,
    count_option,
    flag_option,
    resampling_filter,
    sequential_plan,
)
from foveate.processors.families.internvl_video import (
    InternVlHfVideoProcessor,
    InternVlVideoProcessor,
)
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid, cut_grid, tiles_in_order
from foveate.processors.media.resize import resize

_SINGLE_TILE = TileGrid(1, 1)
_SYSTEM_PROMPT = (
    "你是书生·万象，英文名是InternVL，"  # noqa: RUF001 (Chinese punctuation)
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)


def _chatml_template(content: str) -> str:
    """`content` is the Jinja that writes message `m`."""
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        + content
        + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


class StretchedGridProcessor(FamilyProcessor[InternVlConfig]):
    """The tiling and image tokens of both InternVL layouts, and of H2O-VL."""

    image_token = "<IMG_CONTEXT>"
    _filter = Image.Resampling.BICUBIC
    _use_thumbnail = True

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

    def _plans_from(self, size: Size, grid: TileGrid) -> Iterator[ImagePlan]:
        """The plan of this grid, then of the closest grid with fewer tiles, and so on."""
        rows = self._config.rows_per_tile
        while grid != _SINGLE_TILE:
            count = grid.rows * grid.columns
            if self._use_thumbnail:
                yield sequential_plan([grid], rows)
            else:
                layout = tiles_in_order(count, rows)
                yield ImagePlan(item_rows=(rows,) * count, layout=layout, grids=[grid])
            grid = self._closest_grid(size, grids_between(1, count - 1))
        yield sequential_plan([], rows)

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        grids = list(plan.grids)
        if self._use_thumbnail or not grids:
            grids.append(_SINGLE_TILE)
        stretched = (resize(image, grid.canvas(self._tile_size), self._filter) for grid in grids)
        return [tile for pixels in stretched for tile in cut_grid(pixels, self._tile_size)]

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The tag may be ordinary text to the tokenizer, which could merge it with its neighbours.
        text = self.image_tag.sub(f"<img>{self.image_token}</img>", text)
        return self.tokenizer.encode(text, add_special_tokens)


def grids_between(min_tiles: int, max_tiles: int) -> list[TileGrid]:
    """All grids whose tile count is in this range, by ascending count."""
    return [
        TileGrid(count // columns, columns)
        for count in range(min_tiles, max_tiles + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    ]


class _InternVlBase(StretchedGridProcessor):
    """`option_names` are the switch for tiling, the fewest tiles, and the most."""

    end_tokens = ("<|im_end|>",)
    _split: bool
    _min_tiles: int
    _max_tiles: int

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        split_name, min_name, max_name = self.option_names
        min_tiles = count_option(options, min_name, self._min_tiles, MAX_TILES)
        max_tiles = count_option(options, max_name, self._max_tiles, MAX_TILES)
        if not flag_option(options, split_name, self._split) or max_tiles == 1:
            return self._plans_from(size, _SINGLE_TILE)
        if min_tiles > max_tiles:
            raise RequestError(
                f"{min_name} is {min_tiles}, which is more than {max_name}, {max_tiles}: set both "
                "in mm_processor_kwargs."
            )
        return self._plans_from(size, self._closest_grid(size, grids_between(min_tiles, max_tiles)))


class InternVlProcessor(_InternVlBase):
    option_names = ("dynamic_image_size", "min_dynamic_patch", "max_dynamic_patch")
    format_messages = AsText("<image>\n")
    fallback_template = (
        "{% if messages[0].role != 'system' %}"
        f"{{{{ '<|im_start|>system\\n{_SYSTEM_PROMPT}<|im_end|>\\n' }}}}"
        "{% endif %}"
    ) + _chatml_template("{{ m.content }}")
    tokenizer_as_stored = True
    video_class = InternVlVideoProcessor

    def read_settings(self) -> None:
        config = self._checkpoint.config
        self._split = config.get("dynamic_image_size", False)
        self._min_tiles = config.size("min_dynamic_patch", 1)
        self._max_tiles = config.size("max_dynamic_patch", 6)
        self._use_thumbnail = config.get("use_thumbnail", False)
        config.assume(template="internvl2_5")
        # The publisher's code uses these only in training, or not at all.
        config.ignore("pad2square")
        for name in ("preprocessor_config.json", "processor_config.json"):
            self._checkpoint.read(name, required=False).ignore("*")

    @cached_property
    def chat_template(self) -> str:
        # Some checkpoints kept Qwen's template. The publisher's code uses another system prompt.
        stored = stored_template(self._checkpoint, tokenizer_first=True)
        return stored if stored and "You are Qwen" not in stored else self.fallback_template


class InternVlHfProcessor(_InternVlBase):
    image_tag = re.compile("<IMG_CONTEXT>")
    image_tag_example = "<IMG_CONTEXT>"
    option_names = ("crop_to_patches", "min_patches", "max_patches")
    video_class = InternVlHfVideoProcessor
    fallback_template = _chatml_template(
        "{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '<IMG_CONTEXT>\\n' }}{% endfor %}"
    )

    def read_settings(self) -> None:
        stored = self._checkpoint.image_processor_config()
        stored.expect_any("image_processor_type", *class_names("GotOcr2ImageProcessor"))
        stored.expect(do_resize=True, default_to_square=True)
        # transformers' processor overrides the stored value, which is false as published.
        stored.ignore("crop_to_patches")
        self._split = True
        self._min_tiles = stored.size("min_patches", 1)
        self._max_tiles = stored.size("max_patches", 12)
        self._filter = resampling_filter(stored, Image.Resampling.BICUBIC)
        self._checkpoint.read("tokenizer_config.json", required=False).expect(
            start_image_token="<img>",
            context_image_token=self.image_token,
            end_image_token="</img>",
        )
        # The number of image tokens is the layout's length.
        self._checkpoint.read("processor_config.json", required=False).ignore("image_seq_length")

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The tag is a token here, so `image_token_ids` adds the markers, to token ids as to text.
        return self.tokenizer.encode(text, add_special_tokens)

    def image_token_ids(self, plan: ImagePlan) -> list[int]:
        start, end = map(self.tokenizer.require, ("<img>", "</img>"))
        return [start, *super().image_token_ids(plan), end]

    def token_count(self, plan: ImagePlan) -> int:
        return len(plan.layout) + 2
