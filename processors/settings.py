"""A processor's settings and limits, and the checks of a prompt against them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from foveate.models.errors import suggestion
from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.sources import ImageLimits
from foveate.processors.prompts import Detail
from foveate.processors.tokenizer import Tokenizer

_MIN_CHARACTER_LIMIT = 2**18  # shorter text is always tokenized
# A vocabulary's longest token can have hundreds of characters. Real text averages under 5.
_MAX_MEAN_TOKEN_LENGTH = 16
_DEFAULT_ANSWER_TOKENS = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessorSettings:
    max_model_len: int
    vocab_size: int
    detail: Detail = "auto"
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_images: int | None = None
    max_item_rows: int | None = None  # of an encoder item, if that is less than the context
    image_limits: ImageLimits = field(default_factory=ImageLimits)
    chat_template: str | None = None

    def answer_room(self, max_tokens: int | None) -> int:
        """The tokens of context that `detail="auto"` tries to leave for the answer."""
        if max_tokens is not None and max_tokens < self.max_model_len:
            return max_tokens
        return max(1, min(_DEFAULT_ANSWER_TOKENS, self.max_model_len // 4))

    def can_encode(self, item_rows: Iterable[int]) -> bool:
        return self.max_item_rows is None or all(rows <= self.max_item_rows for rows in item_rows)

    def check_item_rows(self, item_rows: Collection[int]) -> None:
        if not self.can_encode(item_rows):
            raise RequestError(
                f"An image takes {max(item_rows):,} tokens, and this engine encodes at most "
                f"{self.max_item_rows:,} at once: use detail='auto', or lower max_pixels in "
                "mm_processor_kwargs.",
                code=ErrorCode.IMAGE_TOO_LARGE,
            )

    def check_image_count(self, count: int) -> None:
        if self.max_images is not None and count > self.max_images:
            raise RequestError(
                f"The prompt has {count} images, but limit_mm_per_prompt allows "
                f"{self.max_images}: send fewer, or raise the limit."
            )

    def check_video_count(self, count: int) -> None:
        if (limit := self.image_limits.max_videos) is not None and count > limit:
            raise RequestError(
                f"The prompt has {count} videos, but limit_mm_per_prompt allows {limit}: send "
                "fewer, or raise the limit."
            )

    def check_characters(self, count: int, tokenizer: Tokenizer) -> None:
        """Refuses text that cannot fit before it is tokenized, which could take minutes."""
        could_fit = self.max_model_len * tokenizer.longest_token
        plausible = max(self.max_model_len * _MAX_MEAN_TOKEN_LENGTH, 2**20)
        if count > max(min(could_fit, plausible), _MIN_CHARACTER_LIMIT):
            raise RequestError(
                f"The prompt has {count:,} characters, far more than max_model_len="
                f"{self.max_model_len} holds: shorten it.",
                code=ErrorCode.PROMPT_TOO_LONG,
            )
        cost.charge(count * cost.SECONDS_PER_CHARACTER)

    def options(self, given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        """The engine's mm_processor_kwargs, overridden by the request's. Checks their names."""
        options = {**self.mm_processor_kwargs, **given}
        for name in options:
            if name not in known:
                raise RequestError(
                    f"This model has no {name!r} in mm_processor_kwargs. {suggestion(name, known)}"
                )
        return options
