"""The steps that every family shares, from a caller's prompt to token ids, tiles and a layout."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from foveate.models.errors import suggestion
from foveate.processors.chat import render
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.families.base import FamilyProcessor
from foveate.processors.layout import (
    ImagePlan,
    ImageSize,
    ProcessedPrompt,
    PromptSize,
    TileCollector,
)
from foveate.processors.media.images import OpenedImage, open_image
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.sources import ImageLimits
from foveate.processors.prompts import (
    Chat,
    Detail,
    ImageInput,
    Message,
    Prompt,
    PromptInput,
    mapping,
    parse_messages,
    parse_prompt,
)
from foveate.processors.tokenizer import Tokenizer, unescape

_ALWAYS_TOKENIZED = 2**18  # characters


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessorSettings:
    max_model_len: int
    vocab_size: int
    detail: Detail = "auto"
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_images: int | None = None
    image_limits: ImageLimits = field(default_factory=ImageLimits)
    chat_template: str | None = None

    def check_image_count(self, count: int) -> None:
        if self.max_images is not None and count > self.max_images:
            raise RequestError(
                f"The prompt has {count} images, but limit_mm_per_prompt allows "
                f"{self.max_images}: send fewer, or raise the limit."
            )

    def check_characters(self, count: int, tokenizer: Tokenizer) -> None:
        """Spares the tokenizer a text that cannot fit, on which it could spend minutes."""
        if count > max(self.max_model_len * tokenizer.longest_token, _ALWAYS_TOKENIZED):
            raise RequestError(
                f"The prompt has {count:,} characters, far more than max_model_len="
                f"{self.max_model_len} holds: shorten it.",
                code=ErrorCode.PROMPT_TOO_LONG,
            )

    def options(self, given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        """A request's mm_processor_kwargs, over the engine's."""
        options = {**self.mm_processor_kwargs, **given}
        for name in options:
            if name not in known:
                raise RequestError(
                    f"This model has no {name!r} in mm_processor_kwargs. {suggestion(name, known)}"
                )
        return options


class PromptProcessor(Protocol):
    """Safe to call from many threads."""

    settings: ProcessorSettings

    def __call__(self, given: PromptInput) -> ProcessedPrompt: ...

    def measure(self, given: PromptInput) -> PromptSize: ...

    def load_tokenizer(self) -> Any:
        """A transformers tokenizer that nothing else uses."""


def escaped_messages(
    chat: Chat, tokenizer: Tokenizer, settings: ProcessorSettings
) -> list[Message]:
    """The conversation, with the model's markers in its text kept as text."""
    messages = parse_messages(chat)
    lengths = (len(part) for m in messages for part in m.parts if isinstance(part, str))
    settings.check_characters(sum(lengths), tokenizer)
    for message in messages:
        texts = iter(tokenizer.escape([part for part in message.parts if isinstance(part, str)]))
        message.parts[:] = [next(texts) if isinstance(p, str) else p for p in message.parts]
    return messages


def chat_prompt(chat: Chat, messages: list[Message], text: str) -> Prompt:
    return Prompt(
        content=text,
        images=[part for m in messages for part in m.parts if isinstance(part, ImageInput)],
        mm_processor_kwargs=mapping(chat.mm_processor_kwargs, "mm_processor_kwargs"),
        cache_salt=chat.cache_salt or "",
        from_chat=True,
    )


def check_token_ids(token_ids: list[int], vocab_size: int) -> None:
    if not token_ids:
        raise RequestError("The prompt is empty: give some text.")
    if outside := [number for number in token_ids if not 0 <= number < vocab_size]:
        raise RequestError(f"The prompt has token id {outside[0]}; ids run to {vocab_size - 1}.")


@dataclass(slots=True)
class _PlannedImage:
    opened: OpenedImage
    plan: ImagePlan
    token_ids: list[int]
    coarser: Iterator[ImagePlan] | None  # None once it cannot or may not be reduced
    reduced: bool = False


class Processor:
    def __init__(self, family: FamilyProcessor[Any], settings: ProcessorSettings) -> None:
        self.family, self.settings = family, settings
        self._pixel_budget = PixelBudget()
        # A bad default should stop the engine from starting, not fail each request.
        next(family.plans((1, 1), 1, self._options({})))

    def __call__(self, given: PromptInput) -> ProcessedPrompt:
        if isinstance(given, ProcessedPrompt):
            return given
        prompt, token_ids, images = self._lay_out(given, must_fit=True)
        positions = np.flatnonzero(np.array(token_ids) == self.family.image_token_id)
        collector = TileCollector(positions)
        for image in images:
            width, height = image.opened.size
            with self._pixel_budget.hold(width * height):
                collector.add(image.plan, self.family.cut(image.opened.decode(), image.plan))
        return ProcessedPrompt(
            text=unescape(prompt.content) if isinstance(prompt.content, str) else None,
            token_ids=token_ids,
            tiles=collector.tiles,
            image_positions=positions,
            layout=collector.layout,
            tile_uses=sorted(collector.uses),
            detail_reduced=any(image.reduced for image in images),
            cache_salt=prompt.cache_salt,
        )

    def measure(self, given: PromptInput) -> PromptSize:
        """Reads only the images' headers."""
        _, token_ids, images = self._lay_out(given, must_fit=False)
        sizes = [
            ImageSize(
                *image.opened.size,
                tokens=len(image.plan.layout),
                tiles=len(image.plan.tile_rows),
                grids=self.family.grids(image.opened.size, image.plan),
            )
            for image in images
        ]
        reduced = any(image.reduced for image in images)
        return PromptSize(token_ids, sum(size.tokens for size in sizes), sizes, reduced)

    def load_tokenizer(self) -> Any:
        return self.family.load_tokenizer()

    def _lay_out(
        self, given: PromptInput, must_fit: bool
    ) -> tuple[Prompt, list[int], list[_PlannedImage]]:
        prompt = self._render(given) if isinstance(given, Chat) else parse_prompt(given)
        count = len(prompt.images)
        self.settings.check_image_count(count)
        options = self._options(prompt.mm_processor_kwargs)
        token_ids = self._tokenize(prompt)
        is_text = isinstance(prompt.content, str)
        order = self.family.image_order(str(prompt.content)) if is_text else range(count)
        images = [self._plan(prompt.images[number], count, options) for number in order]
        return prompt, self._place_images(token_ids, images, not is_text, must_fit), images

    def _render(self, chat: Chat) -> Prompt:
        family = self.family
        messages = escaped_messages(chat, family.tokenizer, self.settings)
        template = chat.chat_template or self.settings.chat_template or family.chat_template
        text = render(
            template, messages, family.template_messages, chat, family.tokenizer.named_tokens
        )
        return chat_prompt(chat, messages, text)

    def _options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return self.settings.options(given, self.family.option_names)

    def _tokenize(self, prompt: Prompt) -> list[int]:
        family, content = self.family, prompt.content
        if isinstance(content, list):
            token_ids = content
        else:
            self.settings.check_characters(len(content), family.tokenizer)
            tags, count = len(family.image_tag.findall(content)), len(prompt.images)
            if tags != count:
                cure = f"write one tag for each image, as {family.image_tag_example}"
                if prompt.from_chat:
                    cure = "the chat template must place each image, so give them in user messages"
                raise RequestError(f"The prompt has {tags} image tags for {count} images: {cure}.")
            token_ids = family.tokenize(content)
            # Templates that write the start token would get a second from the tokenizer.
            if prompt.from_chat and token_ids[:2] == [family.tokenizer.bos_id] * 2:
                del token_ids[0]
        check_token_ids(token_ids, self.settings.vocab_size)
        return token_ids

    def _plan(self, image: ImageInput, count: int, options: Mapping[str, Any]) -> _PlannedImage:
        opened = open_image(image.source, self.settings.image_limits)
        detail = image.detail or self.settings.detail
        plans = self.family.plans(opened.size, count, options)
        plan = [*plans][-1] if detail == "low" else next(plans)
        coarser = plans if detail == "auto" else None
        return _PlannedImage(opened, plan, self.family.image_token_ids(plan), coarser)

    def _place_images(
        self,
        token_ids: list[int],
        images: list[_PlannedImage],
        may_be_expanded: bool,
        must_fit: bool,
    ) -> list[int]:
        marker = self.family.image_token_id
        found, planned = token_ids.count(marker), sum(len(image.plan.layout) for image in images)
        if may_be_expanded and found == planned:
            self._fit(len(token_ids), [], must_fit)
            return token_ids
        if found != len(images):
            raise RequestError(
                f"The prompt holds {found} {self.family.image_token} tokens for {len(images)} "
                "images. Give a prompt string with no image tokens but one tag for each image, "
                f"as {self.family.image_tag_example}: the engine expands them."
            )
        self._fit(len(token_ids) - len(images), images, must_fit)
        runs = (image.token_ids for image in images)
        return [n for number in token_ids for n in (next(runs) if number == marker else (number,))]

    def _fit(self, text_tokens: int, images: list[_PlannedImage], must_fit: bool) -> None:
        """Coarsens the costliest `auto` image until the prompt leaves room for an answer."""
        limit = self.settings.max_model_len
        while (total := text_tokens + sum(len(image.token_ids) for image in images)) >= limit:
            reducible = [(image, image.coarser) for image in images if image.coarser]
            if not reducible and not must_fit:
                return
            if not reducible:
                counts = "".join(
                    f", {len(image.token_ids)} for image {n}" for n, image in enumerate(images, 1)
                )
                raise RequestError(
                    f"The prompt takes {total} tokens ({text_tokens} of text{counts}), which "
                    f"leaves no room for an answer in max_model_len={limit}. Shorten the text, "
                    "send fewer images or detail='low', or raise max_model_len.",
                    code=ErrorCode.PROMPT_TOO_LONG,
                )
            image, coarser = max(reducible, key=lambda pair: len(pair[0].token_ids))
            plan = next((p for p in coarser if len(p.layout) < len(image.plan.layout)), None)
            if plan is None:
                image.coarser = None
            else:
                image.plan, image.reduced = plan, True
                image.token_ids = self.family.image_token_ids(plan)
