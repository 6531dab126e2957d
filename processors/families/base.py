"""The base class for a family's tiling and prompt format, and helpers that families share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from PIL import Image

from foveate.models.families.base import ModelConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import TemplateMessages, as_parts, stored_template
from foveate.processors.errors import RequestError
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid
from foveate.processors.prompts import Message
from foveate.processors.tokenizer import Tokenizer, load_tokenizer

Plan = TypeVar("Plan", bound=ImagePlan)
MAX_TILES = 256  # bounds the options, because tiles use memory before a request is admitted


class FamilyProcessor(ABC, Generic[Plan]):
    image_tag: ClassVar[re.Pattern[str]] = re.compile("<image>")  # marks an image in prompt text
    image_tag_example: ClassVar[str] = "<image>"
    image_token: ClassVar[str] = "<image>"  # the placeholder at each position of a layout
    end_tokens: ClassVar[tuple[str, ...]] = ()  # stop tokens, in addition to those in the configs
    unescaped_tokens: ClassVar[tuple[str, ...]] = ()  # special tokens that users may type in chat
    option_names: ClassVar[tuple[str, ...]] = ()  # the valid keys of mm_processor_kwargs
    fallback_template: str  # the chat template, if the checkpoint has none
    # True where the publisher's code predates transformers 5, which rebuilds some tokenizers.
    tokenizer_as_stored: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        self._checkpoint = checkpoint
        self._tile_size = config.tower.tile_size

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Loaded on first use, because planning an image's tiles needs only the configs."""
        return Tokenizer(self.load_tokenizer(), self.image_tag, self.unescaped_tokens)

    @cached_property
    def image_token_id(self) -> int:
        return self.tokenizer.require(self.image_token)

    @cached_property
    def chat_template(self) -> str:
        return stored_template(self._checkpoint) or self.fallback_template

    @abstractmethod
    def plans(self, size: Size, image_count: int, options: Mapping[str, Any]) -> Iterator[Plan]:
        """Yields the publisher's tiling of an image, then increasingly coarse tilings."""

    @abstractmethod
    def cut(self, image: Image.Image, plan: Plan) -> list[Pixels]:
        """Resizes and splits the image. Returns the tiles in the plan's order."""

    @abstractmethod
    def grids(self, size: Size, plan: Plan) -> list[TileGrid]:
        """The plan's tile boundaries, for display."""

    def load_tokenizer(self) -> Any:
        return load_tokenizer(self._checkpoint, self.tokenizer_as_stored)

    @property
    def eos_ids(self) -> frozenset[int]:
        ids = (self.tokenizer.eos_id, *map(self.tokenizer.find, self.end_tokens))
        return frozenset(token_id for token_id in ids if token_id is not None)

    def tokenize(self, text: str) -> list[int]:
        """Token ids with one image token for each image."""
        return self.tokenizer.encode(text)

    def image_order(self, text: str) -> Sequence[int]:
        """For each image tag in the text, the index of its image in the request."""
        return range(len(self.image_tag.findall(text)))

    def image_token_ids(self, plan: Plan) -> list[int]:
        """The tokens that replace an image's single image token."""
        return [self.image_token_id] * len(plan.layout)

    def token_count(self, plan: Plan) -> int:
        """The length of `image_token_ids`. Avoids loading the tokenizer if possible."""
        return len(plan.layout)

    def template_messages(self, messages: Sequence[Message]) -> TemplateMessages:
        """Converts messages to the form that the family's chat templates expect."""
        return as_parts(messages)


def flag_option(options: Mapping[str, Any], name: str, default: bool) -> bool:
    value = options.get(name, default)
    if not isinstance(value, bool):
        raise RequestError(f"{name} in mm_processor_kwargs must be True or False, not {value!r}.")
    return value


def count_option(options: Mapping[str, Any], name: str, default: int, maximum: int) -> int:
    value = options.get(name, default)
    if type(value) is not int or not 1 <= value <= max(maximum, default):
        raise RequestError(
            f"{name} in mm_processor_kwargs must be a whole number from 1 to {maximum}, "
            f"not {value!r}."
        )
    return value


def padded_grid(size: Size, canvas: Size, tile_size: int) -> TileGrid:
    """The grid of an image that is scaled to fit the canvas, and centred on it."""
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    width, height = (outer / (inner * scale) for outer, inner in zip(canvas, size, strict=True))
    return TileGrid(canvas[1] // tile_size, canvas[0] // tile_size, width, height)


def best_canvas(size: Size, canvases: Sequence[Size]) -> Size:
    """The canvas that keeps the most pixels. Ties go to the smallest, then to the first."""
    width, height = size

    def score(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        kept = min(int(width * scale) * int(height * scale), width * height)
        return kept, -canvas[0] * canvas[1]

    return max(canvases, key=score)


def coarser_canvases(size: Size, canvases: Sequence[Size]) -> Iterator[Size]:
    """Yields the best canvas, then the best smaller canvas, and so on."""
    while canvases:
        width, height = best_canvas(size, canvases)
        yield width, height
        canvases = [canvas for canvas in canvases if canvas[0] * canvas[1] < width * height]
