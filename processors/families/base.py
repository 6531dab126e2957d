"""The base class for a family's tiling and prompt format, and helpers that families share."""

import math
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from PIL import Image

from foveate.models.families.base import ModelConfig
from foveate.models.families.registry import native_family
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.processors.chat.markers import SAMPLE_IMAGE_SIZE, Markers
from foveate.processors.chat.template import AsText, MessageFormatter, as_parts, stored_template
from foveate.processors.errors import RequestError
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid, tiles_in_order
from foveate.processors.media.pages import scaled
from foveate.processors.stored_tokenizer import load_stored_tokenizer
from foveate.processors.tokenizer import Tokenizer, load_tokenizer

FamilyConfig = TypeVar("FamilyConfig", bound=ModelConfig)
Options = Mapping[str, Any]  # mm_processor_kwargs
MAX_TILES = 256  # bounds the options, because tiles use memory before a request is admitted


class FamilyProcessor(ABC, Generic[FamilyConfig]):
    image_tag: ClassVar[re.Pattern[str]] = re.compile("<image>")  # marks an image in prompt text
    image_tag_example: ClassVar[str] = "<image>"
    image_token: ClassVar[str] = "<image>"  # the placeholder at each position of a layout
    end_tokens: ClassVar[tuple[str, ...]] = ()  # stop tokens, in addition to those in the configs
    option_names: ClassVar[tuple[str, ...]] = ()  # the valid keys of mm_processor_kwargs
    fallback_template: str  # the chat template, if the checkpoint has none
    # Converts messages to the form that the family's chat templates expect.
    format_messages: MessageFormatter = staticmethod(as_parts)
    # True where the publisher's code predates transformers 5, which rebuilds some tokenizers.
    tokenizer_as_stored: ClassVar[bool] = False
    video_class: Any = None  # a subclass of `VideoProcessor`, if the family takes video

    def __init__(self, checkpoint: Checkpoint, config: FamilyConfig) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._tile_size = config.tower.tile_size
        self._one_tile = (self._tile_size, self._tile_size)
        self.read_settings()

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @property
    def config(self) -> FamilyConfig:
        return self._config

    @property
    def all_option_names(self) -> tuple[str, ...]:
        return (*self.option_names, *(self.video_class.option_names if self.video_class else ()))

    @property
    def any_tag(self) -> re.Pattern[str]:
        """Matches an image's tag, or a video's."""
        tags = [self.image_tag, *([self.video_class.tag] if self.video_class else [])]
        return re.compile("|".join(tag.pattern for tag in tags))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Loaded on first use, because planning an image's tiles needs only the configs."""
        stored = load_stored_tokenizer(self._checkpoint, self.tokenizer_as_stored)
        return Tokenizer(self.load_tokenizer() if stored is None else stored, self.any_tag)

    @cached_property
    def markers(self) -> Markers:
        settings = [
            self._checkpoint.config.values,
            self._checkpoint.read("generation_config.json", required=False).values,
            {"eos_token_id": list(self.eos_ids)},
        ]
        return Markers(
            self.tokenizer,
            settings,
            self.chat_template,
            self.formatter_for,
            self._sample_image_ids,
        )

    @cached_property
    def image_token_id(self) -> int:
        return self.tokenizer.require(self.image_token)

    @cached_property
    def chat_template(self) -> str:
        # Publishers whose messages are strings apply the tokenizer's template.
        tokenizer_first = isinstance(self.format_messages, AsText)
        return stored_template(self._checkpoint, tokenizer_first) or self.fallback_template

    @abstractmethod
    def read_settings(self) -> None:
        """Reads and checks the preprocessing settings in the checkpoint's configs."""

    @abstractmethod
    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        """Yields the publisher's tiling of an image, then increasingly coarse tilings."""

    @abstractmethod
    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        """Resizes and splits the image. Returns the encoder items' pixels in the plan's order."""

    def low_detail_plan(self, size: Size, image_count: int, options: Options) -> ImagePlan:
        """The plan for `detail="low"`: by default the coarsest."""
        return [*self.candidate_plans(size, image_count, options)][-1]

    def page_size(self, size: Size, image_count: int, options: Options) -> Size:
        """The size to render a page of this shape at: the least that the finest tiling fills."""
        size = scaled(size, math.inf)  # a small image could get fewer tiles
        return self.filling_size(size, next(self.candidate_plans(size, image_count, options)))

    def filling_size(self, size: Size, plan: ImagePlan) -> Size:
        """The least size of this shape that fills the plan's tiles without being enlarged."""
        grids = plan.grids or [TileGrid(1, 1)]
        across = max(grid.columns / grid.width for grid in grids) / size[0]
        down = max(grid.rows / grid.height for grid in grids) / size[1]
        return scaled(size, self._tile_size * max(across, down))

    def formatter_for(self, template: str) -> MessageFormatter:
        return self.format_messages

    def load_tokenizer(self) -> Any:
        return load_tokenizer(self._checkpoint, self.tokenizer_as_stored)

    @property
    def eos_ids(self) -> frozenset[int]:
        ids = (self.tokenizer.eos_id, *map(self.tokenizer.find, self.end_tokens))
        return frozenset(token_id for token_id in ids if token_id is not None)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Token ids with one image token for each image."""
        return self.tokenizer.encode(text, add_special_tokens)

    def image_order(self, text: str) -> Sequence[int]:
        """For each image tag in the text, the index of its image in the request."""
        return range(len(self.image_tag.findall(text)))

    def text_before(self, plan: ImagePlan) -> str:
        """Words that go before the image's tag, and are tokenized with the prompt's own."""
        return ""

    def image_token_ids(self, plan: ImagePlan) -> list[int]:
        """The tokens that replace an image's single image token."""
        return [self.image_token_id] * len(plan.layout)

    def token_count(self, plan: ImagePlan) -> int:
        """The length of `image_token_ids`. Avoids loading the tokenizer if possible."""
        return len(plan.layout)

    def _sample_image_ids(self) -> list[int]:
        plan = next(self.candidate_plans(SAMPLE_IMAGE_SIZE, 1, {}))
        return [*self.tokenize(self.image_tag_example), *self.image_token_ids(plan)]


def load_family_processor(checkpoint: Checkpoint, config: ModelConfig) -> FamilyProcessor[Any]:
    """Reads only the configs, which is enough to plan an image's tiles."""
    family = native_family(checkpoint.config)
    assert family, "`config` was read by a native family"
    processor_class: type[FamilyProcessor[Any]] = pkgutil.resolve_name(
        f"{__package__}.{family.module}:{family.processor_class}"
    )
    return processor_class(checkpoint, config)


def class_names(*stems: str) -> list[str]:
    """The names under which transformers has saved these image processors."""
    return [stem + suffix for stem in stems for suffix in ("", "Fast", "Pil")]


def resampling_filter(config: Config, default: Image.Resampling) -> Image.Resampling:
    config.expect_any("resample", *map(int, Image.Resampling))
    return Image.Resampling(config.get("resample", int(default)))


def flag_option(options: Options, name: str, default: bool) -> bool:
    value = options.get(name, default)
    if not isinstance(value, bool):
        raise RequestError(f"{name} in mm_processor_kwargs must be True or False, not {value!r}.")
    return value


def count_option(options: Options, name: str, default: int, maximum: int) -> int:
    value = options.get(name, default)
    if type(value) is not int or not 1 <= value <= max(maximum, default):
        raise RequestError(
            f"{name} in mm_processor_kwargs must be a whole number from 1 to {maximum}, "
            f"not {value!r}."
        )
    return value


def sequential_plan(
    grids: Sequence[TileGrid], rows_per_tile: int, resizes: tuple[Size, ...] = ()
) -> ImagePlan:
    """The grids' tiles in order, then an overview tile, which replaces any grid of one tile."""
    split = [grid for grid in grids if grid.rows * grid.columns > 1]
    count = sum(grid.rows * grid.columns for grid in split) + 1
    return ImagePlan(
        item_rows=(rows_per_tile,) * count,
        layout=tiles_in_order(count, rows_per_tile),
        grids=split,
        resizes=resizes,
    )


def padded_grid(size: Size, canvas: Size, tile_size: int) -> TileGrid:
    """The grid of an image that is scaled to fit the canvas, and centred on it."""
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    width, height = (outer / (inner * scale) for outer, inner in zip(canvas, size, strict=True))
    return TileGrid(canvas[1] // tile_size, canvas[0] // tile_size, width, height)


def coarser_canvases(size: Size, canvases: Sequence[Size]) -> Iterator[Size]:
    """Yields the best canvas, then the best smaller canvas, and so on.

    The best canvas keeps the most pixels. Ties go to the smallest, then to the first.
    """
    width, height = size

    def score(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        kept = min(int(width * scale) * int(height * scale), width * height)
        return kept, -math.prod(canvas)

    while canvases:
        best = max(canvases, key=score)
        yield best
        canvases = [canvas for canvas in canvases if math.prod(canvas) < math.prod(best)]
