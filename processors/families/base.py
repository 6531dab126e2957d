"""What a family's processor decides: how images are cut, and how they stand in a prompt."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from PIL import Image

from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import TemplateMessages, as_parts, stored_template
from foveate.processors.errors import RequestError
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid
from foveate.processors.prompts import Message
from foveate.processors.tokenizer import Tokenizer, load_tokenizer

Plan = TypeVar("Plan", bound=ImagePlan)
MAX_TILES = 256  # that an option may ask for, since each costs memory before it is admitted


class FamilyProcessor(ABC, Generic[Plan]):
    image_tag: ClassVar[re.Pattern[str]] = re.compile("<image>")  # what a raw prompt holds
    image_tag_example: ClassVar[str] = "<image>"
    image_token: ClassVar[str] = "<image>"  # what stands at each position of a layout
    end_tokens: ClassVar[tuple[str, ...]] = ()  # these end an answer, whatever the configs say
    typable_tokens: ClassVar[tuple[str, ...]] = ()  # special, but meant for users to type in chat
    option_names: ClassVar[tuple[str, ...]] = ()  # in mm_processor_kwargs
    fallback_template: str  # for a checkpoint that has none
    # True where the publisher's code predates transformers 5, which rebuilds some tokenizers.
    tokenizer_as_stored: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Loaded when first used, since tiling an image needs only the configs."""
        return Tokenizer(self.load_tokenizer(), self.image_tag, self.typable_tokens)

    @cached_property
    def image_token_id(self) -> int:
        return self.tokenizer.require(self.image_token)

    @cached_property
    def chat_template(self) -> str:
        return stored_template(self._checkpoint) or self.fallback_template

    @abstractmethod
    def plans(self, size: Size, image_count: int, options: Mapping[str, Any]) -> Iterator[Plan]:
        """The publisher's tiling of one of a request's images, then ever coarser ones."""

    @abstractmethod
    def cut(self, image: Image.Image, plan: Plan) -> list[Pixels]:
        """The plan's tiles, in its order."""

    @abstractmethod
    def grids(self, size: Size, plan: Plan) -> list[TileGrid]:
        """Where the plan cuts the image, for a person to see."""

    def load_tokenizer(self) -> Any:
        return load_tokenizer(self._checkpoint, self.tokenizer_as_stored)

    @property
    def eos_ids(self) -> frozenset[int]:
        ids = (self.tokenizer.eos_id, *map(self.tokenizer.find, self.end_tokens))
        return frozenset(number for number in ids if number is not None)

    def tokenize(self, text: str) -> list[int]:
        """Token ids with one image token for each image."""
        return self.tokenizer.encode(text)

    def image_order(self, text: str) -> Sequence[int]:
        """Which of the caller's images each tag stands for."""
        return range(len(self.image_tag.findall(text)))

    def image_token_ids(self, plan: Plan) -> list[int]:
        """What that one token grows into."""
        return [self.image_token_id] * len(plan.layout)

    def token_count(self, plan: Plan) -> int:
        """The length of `image_token_ids`, without the tokenizer where that can be."""
        return len(plan.layout)

    def template_messages(self, messages: Sequence[Message]) -> TemplateMessages:
        return as_parts(messages)


def flag_option(options: Mapping[str, Any], name: str, default: bool) -> bool:
    value = options.get(name, default)
    if not isinstance(value, bool):
        raise RequestError(f"{name} in mm_processor_kwargs must be True or False, not {value!r}.")
    return value


def count_option(options: Mapping[str, Any], name: str, default: int, most: int) -> int:
    value = options.get(name, default)
    if type(value) is not int or not 1 <= value <= max(most, default):
        raise RequestError(
            f"{name} in mm_processor_kwargs must be a whole number from 1 to {most}, not {value!r}."
        )
    return value


def padded_grid(size: Size, canvas: Size, tile_size: int) -> TileGrid:
    """For an image that is scaled to fit the canvas, and centred on it."""
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    width, height = (outer / (inner * scale) for outer, inner in zip(canvas, size, strict=True))
    return TileGrid(canvas[1] // tile_size, canvas[0] // tile_size, width, height)


def best_canvas(size: Size, canvases: Sequence[Size]) -> Size:
    """The one that keeps the most of the image's own pixels, then the smallest, then the first."""
    width, height = size

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        kept = min(int(width * scale) * int(height * scale), width * height)
        return kept, -canvas[0] * canvas[1]

    return max(canvases, key=merit)


def coarser_canvases(size: Size, canvases: Sequence[Size]) -> Iterator[Size]:
    """The best canvas, then the best of those that are smaller, and so on."""
    while canvases:
        width, height = best_canvas(size, canvases)
        yield width, height
        canvases = [canvas for canvas in canvases if canvas[0] * canvas[1] < width * height]
