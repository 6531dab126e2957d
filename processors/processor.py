"""The preprocessing that all families share: from a prompt to token ids and encoder items."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from foveate.models.errors import suggestion
from foveate.processors import cost
from foveate.processors.chat import apply_template
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.families.base import FamilyProcessor
from foveate.processors.layout import (
    ImagePlan,
    ImageSize,
    ItemCollector,
    ProcessedPrompt,
    PromptSize,
)
from foveate.processors.markers import Markers
from foveate.processors.media.admission import charge_decoding, open_images
from foveate.processors.media.images import OpenedImage
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.preview import preview_url
from foveate.processors.media.sources import ImageLimits
from foveate.processors.prompts import (
    Chat,
    Detail,
    ImageInput,
    Prompt,
    PromptInput,
    RawPrompt,
    as_mapping,
    parse_messages,
    parse_prompt,
)
from foveate.processors.tokenizer import Tokenizer, unescape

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


class PromptProcessor(Protocol):
    """The interface of the native and the transformers processor. Both are thread-safe."""

    settings: ProcessorSettings
    pixel_budget: PixelBudget

    def __call__(self, given: RawPrompt, max_tokens: int | None = None) -> ProcessedPrompt:
        """Tokenizes the prompt and prepares its images. Raises if it exceeds the context."""

    def measure(
        self, given: PromptInput, with_previews: bool = False, max_tokens: int | None = None
    ) -> PromptSize:
        """Counts the prompt's tokens, even if they exceed the context."""

    def load_tokenizer(self) -> Any:
        """Loads a new transformers tokenizer, which the caller may modify."""


def render_chat(
    chat: Chat,
    template: str,
    markers: Markers,
    settings: ProcessorSettings,
) -> Prompt:
    """Applies the chat template. Markers in the messages' text are escaped first."""
    tokenizer = markers.tokenizer
    format_messages = markers.formatter_for(template)
    messages = parse_messages(chat)
    parts = [part for message in messages for part in message.parts]
    cost.charge(len(parts) * cost.SECONDS_PER_PART)
    settings.check_characters(sum(len(part) for part in parts if isinstance(part, str)), tokenizer)
    for message in messages:
        texts = iter(markers.escape([p for p in message.parts if isinstance(p, str)], template))
        message.parts[:] = [next(texts) if isinstance(p, str) else p for p in message.parts]
    return Prompt(
        content=apply_template(template, messages, format_messages, chat, tokenizer.named_tokens),
        images=[part for part in parts if isinstance(part, ImageInput)],
        mm_processor_kwargs=as_mapping(chat.mm_processor_kwargs, "mm_processor_kwargs"),
        cache_salt=chat.cache_salt or "",
        from_chat=True,
    )


def check_token_ids(token_ids: list[int], vocab_size: int) -> None:
    cost.charge(len(token_ids) * cost.SECONDS_PER_TOKEN)
    if not token_ids:
        raise RequestError("The prompt is empty: give some text.")
    if invalid := [token for token in token_ids if not 0 <= token < vocab_size]:
        raise RequestError(f"The prompt has token id {invalid[0]}; ids run to {vocab_size - 1}.")


@dataclass(slots=True, eq=False)
class _PlannedImage:
    opened: OpenedImage
    plan: ImagePlan
    token_ids: list[int]
    coarser_plans: Iterator[ImagePlan]  # empty unless detail is 'auto'
    reduced: bool = False


class _Reduction(NamedTuple):
    image: _PlannedImage
    plan: ImagePlan
    saved_tokens: int


class Processor:
    """The processor of native models. `family` supplies the tiling and the prompt format."""

    def __init__(self, family: FamilyProcessor[Any], settings: ProcessorSettings) -> None:
        self.family = family
        self.settings = settings
        self.pixel_budget = PixelBudget(settings.image_limits.memory_bytes)
        # Bad files and invalid mm_processor_kwargs should fail at startup, not in each request.
        _ = family.image_token_id, family.chat_template, family.markers
        next(family.candidate_plans((1, 1), 1, settings.options({}, family.option_names)))

    def __call__(self, given: RawPrompt, max_tokens: int | None = None) -> ProcessedPrompt:
        prompt, token_ids, images = self._plan_prompt(given, max_tokens, must_fit=True)
        for image in images:
            self.settings.check_item_rows(image.plan.item_rows)
        image_indices = np.flatnonzero(np.array(token_ids) == self.family.image_token_id)
        collector = ItemCollector(len(token_ids), image_indices)
        charge_decoding(image.opened for image in images)
        cost.charge(len(image_indices) * cost.SECONDS_PER_IMAGE_TOKEN)
        for image in images:
            with self.pixel_budget.hold(image.opened.decode_bytes):
                collector.add(image.plan, self.family.make_items(image.opened.decode(), image.plan))
        return ProcessedPrompt(
            text=unescape(prompt.content) if isinstance(prompt.content, str) else None,
            token_ids=token_ids,
            items=collector.items,
            image_indices=image_indices,
            layout=collector.layout,
            item_uses=sorted(collector.uses),
            positions=collector.positions,
            spans=collector.spans,
            detail_reduced=any(image.reduced for image in images),
            cache_salt=prompt.cache_salt,
        )

    def measure(
        self, given: PromptInput, with_previews: bool = False, max_tokens: int | None = None
    ) -> PromptSize:
        """Counts the prompt's tokens. Without previews, reads only the images' headers."""
        _, token_ids, images = self._plan_prompt(given, max_tokens, must_fit=False)
        sizes = [
            ImageSize(
                *image.opened.size,
                tokens=len(image.plan.layout),
                tiles=len(image.plan.item_rows),
                grids=image.plan.grids,
            )
            for image in images
        ]
        if with_previews:
            charge_decoding(image.opened for image in images)
        previews = (preview_url(image.opened, self.pixel_budget) for image in images)
        return PromptSize(
            token_ids,
            sum(size.tokens for size in sizes),
            sizes,
            any(image.reduced for image in images),
            list(previews) if with_previews else None,
        )

    def load_tokenizer(self) -> Any:
        return self.family.load_tokenizer()

    def _plan_prompt(
        self, given: PromptInput, max_tokens: int | None, must_fit: bool
    ) -> tuple[Prompt, list[int], list[_PlannedImage]]:
        """Tokenizes the prompt and chooses each image's tiling, without decoding any image."""
        prompt = self._render(given) if isinstance(given, Chat) else parse_prompt(given)
        count = len(prompt.images)
        self.settings.check_image_count(count)
        options = self.settings.options(prompt.mm_processor_kwargs, self.family.option_names)
        token_ids = self._tokenize(prompt)
        check_token_ids(token_ids, self.settings.vocab_size)
        is_text = isinstance(prompt.content, str)
        order = self.family.image_order(str(prompt.content)) if is_text else range(count)
        opened = open_images([image.source for image in prompt.images], self.settings.image_limits)
        images = [self._plan_image(prompt.images[n], opened[n], count, options) for n in order]
        token_ids = self._expand_images(token_ids, images, not is_text, max_tokens, must_fit)
        return prompt, token_ids, images

    def _render(self, chat: Chat) -> Prompt:
        template = chat.chat_template or self.settings.chat_template or self.family.chat_template
        return render_chat(chat, template, self.family.markers, self.settings)

    def _tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt.content, list):
            return prompt.content
        self.settings.check_characters(len(prompt.content), self.family.tokenizer)
        tags = len(self.family.image_tag.findall(prompt.content))
        if tags != len(prompt.images):
            fix = f"write one tag for each image, as {self.family.image_tag_example}"
            if prompt.from_chat:
                fix = "the chat template must place each image, so give them in user messages"
            raise RequestError(
                f"The prompt has {tags} image tags for {len(prompt.images)} images: {fix}."
            )
        token_ids = self.family.tokenize(prompt.content, prompt.add_special_tokens)
        # If the template writes the BOS token, the tokenizer adds a second one.
        if prompt.from_chat and token_ids[:2] == [self.family.tokenizer.bos_id] * 2:
            del token_ids[0]
        return token_ids

    def _plan_image(
        self, image: ImageInput, opened: OpenedImage, count: int, options: Mapping[str, Any]
    ) -> _PlannedImage:
        detail = image.detail or self.settings.detail
        plans = self.family.candidate_plans(opened.size, count, options)
        plan = (
            self.family.low_detail_plan(opened.size, count, options)
            if detail == "low"
            else next(plans)
        )
        cost.charge(len(plan.layout) * cost.SECONDS_PER_TOKEN)
        coarser = plans if detail == "auto" else iter(())
        wanted = plan
        if not self.settings.can_encode(plan.item_rows):
            plan = next((p for p in coarser if self.settings.can_encode(p.item_rows)), plan)
        token_ids = self.family.image_token_ids(plan)
        return _PlannedImage(opened, plan, token_ids, coarser, reduced=plan is not wanted)

    def _expand_images(
        self,
        token_ids: list[int],
        images: list[_PlannedImage],
        may_be_expanded: bool,
        max_tokens: int | None,
        must_fit: bool,
    ) -> list[int]:
        """Replaces each image token with that image's placeholder tokens."""
        image_token_id = self.family.image_token_id
        found = token_ids.count(image_token_id)
        if may_be_expanded and found == sum(len(image.plan.layout) for image in images):
            self._fit_context(len(token_ids), [], max_tokens, must_fit)
            return token_ids
        if found != len(images):
            raise RequestError(
                f"The prompt holds {found} {self.family.image_token} tokens for {len(images)} "
                "images. Give a prompt string with no image tokens but one tag for each image, "
                f"as {self.family.image_tag_example}: the engine expands them."
            )
        self._fit_context(len(token_ids) - len(images), images, max_tokens, must_fit)
        placeholders = (image.token_ids for image in images)
        return [
            expanded
            for token in token_ids
            for expanded in (next(placeholders) if token == image_token_id else (token,))
        ]

    def _fit_context(
        self, text_tokens: int, images: list[_PlannedImage], max_tokens: int | None, must_fit: bool
    ) -> None:
        """Reduces `auto` images until there is room for the answer."""
        limit = self.settings.max_model_len
        room = self.settings.answer_room(max_tokens)
        total = text_tokens + sum(len(image.token_ids) for image in images)
        missing = total + room - limit
        reductions = []
        steps = self._reductions(images)
        while missing > 0 and (step := next(steps, None)):
            reductions.append(step)
            missing -= step.saved_tokens
        if missing > 0:
            # No tiling fits this max_tokens, so it is only an upper bound, and detail matters more.
            room = min(room, self.settings.answer_room(None))
        for step in reductions:
            if total + room <= limit:
                break
            step.image.plan = step.plan
            step.image.reduced = True
            step.image.token_ids = self.family.image_token_ids(step.plan)
            total -= step.saved_tokens
        if must_fit and total >= limit:
            counts = "".join(
                f", {len(image.token_ids)} for image {n}" for n, image in enumerate(images, 1)
            )
            raise RequestError(
                f"The prompt takes {total} tokens ({text_tokens} of text{counts}), which "
                f"leaves no room for an answer in max_model_len={limit}. Shorten the text, "
                "send fewer images or detail='low', or raise max_model_len.",
                code=ErrorCode.PROMPT_TOO_LONG,
            )

    def _reductions(self, images: list[_PlannedImage]) -> Iterator[_Reduction]:
        """Every step down to the coarsest plans. Each reduces the image with the most tokens."""
        tokens = {image: len(image.token_ids) for image in images}
        rows = {image: len(image.plan.layout) for image in images}
        while tokens:
            image = max(tokens, key=tokens.__getitem__)
            plan = next((p for p in image.coarser_plans if len(p.layout) < rows[image]), None)
            if plan is None:
                del tokens[image]
                continue
            cost.charge(len(plan.layout) * cost.SECONDS_PER_TOKEN)
            count = self.family.token_count(plan)
            yield _Reduction(image, plan, tokens[image] - count)
            tokens[image] = count
            rows[image] = len(plan.layout)
