"""The preprocessing that all families share: from a prompt to token ids and encoder items."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from foveate.processors import cost
from foveate.processors.chat import apply_template
from foveate.processors.documents import expand_documents
from foveate.processors.errors import RequestError
from foveate.processors.families.base import FamilyProcessor
from foveate.processors.image_planner import ImagePlanner, PlannedImage
from foveate.processors.layout import (
    ImageSize,
    ItemCollector,
    ProcessedPrompt,
    PromptSize,
)
from foveate.processors.markers import Markers
from foveate.processors.media.admission import charge_decoding, open_images, text_layer
from foveate.processors.media.images import OpenedImage
from foveate.processors.media.pdf import one_prompt
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.preview import preview_url
from foveate.processors.prompts import (
    Chat,
    ImageInput,
    Prompt,
    PromptInput,
    RawPrompt,
    as_mapping,
    parse_messages,
    parse_prompt,
)
from foveate.processors.settings import ProcessorSettings
from foveate.processors.tokenizer import unescape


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
    groups = _expand([part for part in parts if isinstance(part, ImageInput)], settings)
    pages = iter(groups)
    for message in messages:
        texts = iter(markers.escape([p for p in message.parts if isinstance(p, str)], template))
        message.parts[:] = [
            expanded
            for part in message.parts
            for expanded in ([next(texts)] if isinstance(part, str) else next(pages))
        ]
    return Prompt(
        content=apply_template(template, messages, format_messages, chat, tokenizer.named_tokens),
        images=[image for group in groups for image in group],
        mm_processor_kwargs=as_mapping(chat.mm_processor_kwargs, "mm_processor_kwargs"),
        cache_salt=chat.cache_salt or "",
        from_chat=True,
    )


def read_prompt(given: object, settings: ProcessorSettings) -> Prompt:
    """Parses a prompt that is not a chat. Its text has one image tag for each page."""
    prompt = parse_prompt(given)
    groups = _expand(prompt.images, settings)
    return replace(prompt, images=[image for group in groups for image in group])


def _expand(images: list[ImageInput], settings: ProcessorSettings) -> list[list[ImageInput]]:
    settings.check_image_count(len(images))
    return expand_documents(images, settings.image_limits, settings.max_images)


def check_token_ids(token_ids: list[int], vocab_size: int) -> None:
    cost.charge(len(token_ids) * cost.SECONDS_PER_TOKEN)
    if not token_ids:
        raise RequestError("The prompt is empty: give some text.")
    if invalid := [token for token in token_ids if not 0 <= token < vocab_size]:
        raise RequestError(f"The prompt has token id {invalid[0]}; ids run to {vocab_size - 1}.")


class _PlannedPrompt(NamedTuple):
    prompt: Prompt
    token_ids: list[int]
    opened: list[OpenedImage]  # in the order of the prompt's tags
    images: list[PlannedImage]  # likewise


class Processor:
    """The processor of native models. `family` supplies the tiling and the prompt format."""

    def __init__(self, family: FamilyProcessor[Any], settings: ProcessorSettings) -> None:
        self.family = family
        self.settings = settings
        self.pixel_budget = PixelBudget(settings.image_limits.memory_bytes)
        # Bad files and invalid mm_processor_kwargs should fail at startup, not in each request.
        _ = family.image_token_id, family.chat_template, family.markers
        next(family.candidate_plans((1, 1), 1, settings.options({}, family.option_names)))

    @one_prompt()
    def __call__(self, given: RawPrompt, max_tokens: int | None = None) -> ProcessedPrompt:
        prompt, token_ids, opened, images = self._plan_prompt(given, max_tokens, must_fit=True)
        for image in images:
            self.settings.check_item_rows(image.plan.item_rows)
        image_indices = np.flatnonzero(np.array(token_ids) == self.family.image_token_id)
        collector = ItemCollector(len(token_ids), image_indices)
        charge_decoding(opened)
        cost.charge(len(image_indices) * cost.SECONDS_PER_IMAGE_TOKEN)
        for source, image in zip(opened, images, strict=True):
            with self.pixel_budget.hold(source.decode_bytes):
                collector.add(image.plan, self.family.make_items(source.decode(), image.plan))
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
            text_layer=text_layer(opened),
        )

    @one_prompt()
    def measure(
        self, given: PromptInput, with_previews: bool = False, max_tokens: int | None = None
    ) -> PromptSize:
        """Counts the prompt's tokens. Without previews, reads only the images' headers."""
        _, token_ids, opened, images = self._plan_prompt(given, max_tokens, must_fit=False)
        sizes = [
            ImageSize(
                *source.size,
                tokens=len(image.plan.layout),
                tiles=len(image.plan.item_rows),
                grids=image.plan.grids,
            )
            for source, image in zip(opened, images, strict=True)
        ]
        if with_previews:
            charge_decoding(opened)
        previews = (preview_url(source, self.pixel_budget) for source in opened)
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
    ) -> _PlannedPrompt:
        """Tokenizes the prompt and chooses each image's tiling, without decoding any image."""
        prompt = (
            self._render(given) if isinstance(given, Chat) else read_prompt(given, self.settings)
        )
        count = len(prompt.images)
        options = self.settings.options(prompt.mm_processor_kwargs, self.family.option_names)
        for image in prompt.images:
            image.check_options(self.family.option_names)
        token_ids = self._tokenize(prompt)
        check_token_ids(token_ids, self.settings.vocab_size)
        is_text = isinstance(prompt.content, str)
        order = self.family.image_order(str(prompt.content)) if is_text else range(count)
        sizers = [
            partial(self.family.page_size, image_count=count, options={**options, **image.options})
            for image in prompt.images
        ]
        sources = [image.source for image in prompt.images]
        opened = open_images(sources, self.settings.image_limits, sizers)
        planner = ImagePlanner(self.family, self.settings)
        plans = [
            planner.plan(source.size, image.detail, count, {**options, **image.options})
            for source, image in zip(opened, prompt.images, strict=True)
        ]
        images = [plans[n] for n in order]
        token_ids = self._expand_images(token_ids, images, not is_text, max_tokens, must_fit)
        return _PlannedPrompt(prompt, token_ids, [opened[n] for n in order], images)

    def _render(self, chat: Chat) -> Prompt:
        template = chat.chat_template or self.settings.chat_template or self.family.chat_template
        return render_chat(chat, template, self.family.markers, self.settings)

    def _tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt.content, list):
            return prompt.content
        self.settings.check_characters(len(prompt.content), self.family.tokenizer)
        tags = len(self.family.image_tag.findall(prompt.content))
        if tags != len(prompt.images):
            fix = f"write one tag for each image or page, as {self.family.image_tag_example}"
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

    def _expand_images(
        self,
        token_ids: list[int],
        images: list[PlannedImage],
        may_be_expanded: bool,
        max_tokens: int | None,
        must_fit: bool,
    ) -> list[int]:
        """Replaces each image token with that image's placeholder tokens."""
        image_token_id = self.family.image_token_id
        found = token_ids.count(image_token_id)
        planner = ImagePlanner(self.family, self.settings)
        if may_be_expanded and found == sum(len(image.plan.layout) for image in images):
            if must_fit:
                planner.check_fit(len(token_ids), [])
            return token_ids
        if found != len(images):
            raise RequestError(
                f"The prompt holds {found} {self.family.image_token} tokens for {len(images)} "
                "images. Give a prompt string with no image tokens but one tag for each image, "
                f"as {self.family.image_tag_example}: the engine expands them."
            )
        text_tokens = len(token_ids) - len(images)
        planner.fit_context(text_tokens, images, max_tokens)
        if must_fit:
            planner.check_fit(text_tokens, images)
        placeholders = (self.family.image_token_ids(image.plan) for image in images)
        return [
            expanded
            for token in token_ids
            for expanded in (next(placeholders) if token == image_token_id else (token,))
        ]
