"""The preprocessing that all families share: from a prompt to token ids and encoder items."""

import hashlib
import itertools
import pickle
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Protocol

import numpy as np

from foveate.processors import cost
from foveate.processors.chat.markers import Markers
from foveate.processors.chat.template import AsText, apply_template
from foveate.processors.chat.tool_chat import ToolChat
from foveate.processors.documents import expand_documents
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.families.base import FamilyProcessor
from foveate.processors.families.video import NO_VIDEO_ADVICE, VideoProcessor, load_video_processor
from foveate.processors.layout import (
    EncoderItems,
    ImageSize,
    ItemCollector,
    Pixels,
    ProcessedPrompt,
    PromptSize,
    VideoSize,
)
from foveate.processors.media.admission import charge_decoding, text_layer
from foveate.processors.media.cache import MediaCache
from foveate.processors.media.pdf.reader import one_prompt
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.preview import preview_url
from foveate.processors.media.video.videos import split_videos
from foveate.processors.prompt_parsing import as_mapping, check_text, parse_messages, parse_prompt
from foveate.processors.prompt_planner import Media, PlannedPrompt, PromptImage, PromptPlanner
from foveate.processors.prompts import (
    Chat,
    ImageInput,
    Part,
    Prompt,
    PromptInput,
    RawPrompt,
    VideoInput,
)
from foveate.processors.settings import ProcessorSettings
from foveate.processors.tokenizer import unescape

_VIDEO_TYPE = re.compile(r"""['"]video['"]""")  # in a template that places videos itself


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


def refuse_video(name: str = "it") -> NoReturn:
    """`load_video` for transformers' processor. `name` is the model's."""
    raise RequestError(
        f"This model takes no video, since {name} runs on transformers' processor: "
        f"{NO_VIDEO_ADVICE}.",
        code=ErrorCode.NO_VIDEO,
    )


def render_chat(
    chat: Chat,
    template: str,
    markers: Markers,
    settings: ProcessorSettings,
    load_video: Callable[[], VideoProcessor] = refuse_video,
) -> Prompt:
    """Applies the chat template. Markers in the messages' text are escaped first."""
    tokenizer = markers.tokenizer
    messages = parse_messages(chat)
    parts = [part for message in messages for part in message.parts]
    cost.charge(len(parts) * cost.SECONDS_PER_PART)
    settings.check_characters(sum(len(part) for part in parts if isinstance(part, str)), tokenizer)
    videos = [part for part in parts if isinstance(part, VideoInput)]
    video = load_video() if videos else None
    settings.check_video_count(len(videos))
    if video and not (chat.chat_template or settings.chat_template):
        template = video.chat_template or template
    format_messages = markers.formatter_for(template)
    places_videos = _VIDEO_TYPE.search(template) and not isinstance(format_messages, AsText)
    groups = _expand([part for part in parts if isinstance(part, ImageInput)], settings)
    pages = iter(groups)
    for message in messages:
        texts = iter(markers.escape([p for p in message.parts if isinstance(p, str)], template))
        expanded: list[Part] = []
        for part in message.parts:
            if isinstance(part, VideoInput) and video:
                expanded.append(part if places_videos else video.tag_example + video.after_tag)
            else:
                expanded += [next(texts)] if isinstance(part, str) else next(pages)
        message.parts[:] = expanded
    prepared = ToolChat.prepare(chat, messages, template, markers)
    content = apply_template(
        template, prepared.messages, format_messages, prepared.chat, tokenizer.named_tokens
    )
    return Prompt(
        content=check_text(content, "The chat template's output"),
        images=[image for group in groups for image in group],
        videos=videos,
        mm_processor_kwargs=as_mapping(chat.mm_processor_kwargs, "mm_processor_kwargs"),
        cache_salt=check_text(chat.cache_salt or "", "'cache_salt'"),
        from_chat=True,
        reply=prepared.reply_format(template, content),
    )


def read_prompt(
    given: object,
    settings: ProcessorSettings,
    load_video: Callable[[], VideoProcessor] = refuse_video,
) -> Prompt:
    """Parses a prompt that is not a chat. Its text has one image tag for each page."""
    prompt = parse_prompt(given)
    videos = [replace(v, source=one) for v in prompt.videos for one in split_videos(v.source)]
    if videos:
        load_video()
    settings.check_video_count(len(videos))
    groups = _expand(prompt.images, settings)
    return replace(prompt, images=[image for group in groups for image in group], videos=videos)


def _expand(images: list[ImageInput], settings: ProcessorSettings) -> list[list[ImageInput]]:
    settings.check_image_count(len(images))
    return expand_documents(images, settings.image_limits, settings.max_images)


def check_token_ids(token_ids: list[int], vocab_size: int) -> None:
    cost.charge(len(token_ids) * cost.SECONDS_PER_TOKEN)
    if not token_ids:
        raise RequestError("The prompt is empty: give some text.")
    if invalid := [token for token in token_ids if not 0 <= token < vocab_size]:
        raise RequestError(f"The prompt has token id {invalid[0]}; ids run to {vocab_size - 1}.")


class Processor:
    """The processor of native models. `family` supplies the tiling and the prompt format."""

    def __init__(self, family: FamilyProcessor[Any], settings: ProcessorSettings) -> None:
        self.family = family
        self.settings = settings
        self.pixel_budget = PixelBudget(settings.image_limits.memory_bytes)
        # Bad files and invalid mm_processor_kwargs should fail at startup, not in each request.
        _ = family.image_token_id, family.chat_template, family.markers
        options = settings.options({}, family.all_option_names)
        next(family.candidate_plans((1, 1), 1, options))
        if family.video_class:
            family.video_class.merge_options(options)

    @one_prompt()
    def __call__(self, given: RawPrompt, max_tokens: int | None = None) -> ProcessedPrompt:
        planner, planned = self._plan_prompt(given, max_tokens, must_fit=True)
        prompt, token_ids, media = planned
        for one in media:
            self.settings.check_item_rows(one.planned.plan.item_rows)
        image_indices = np.flatnonzero(np.isin(token_ids, planner.placeholder_ids))
        collector = ItemCollector(len(token_ids), image_indices)
        for one, items in zip(media, self._items(media, prompt.cache_salt), strict=True):
            if isinstance(one, PromptImage):
                collector.add_items(one.planned.plan, items)
                continue
            unused = iter(items)
            for segment in self._video.segments(one.source, one.planned.plan):
                collector.add_items(segment, [*itertools.islice(unused, len(segment.item_rows))])
        return ProcessedPrompt(
            text=unescape(prompt.content) if isinstance(prompt.content, str) else None,
            token_ids=token_ids,
            items=collector.items,
            image_indices=image_indices,
            layout=collector.layout,
            item_uses=sorted(collector.uses),
            positions=collector.positions,
            spans=collector.spans,
            detail_reduced=planned.detail_reduced,
            cache_salt=prompt.cache_salt,
            reply=prompt.reply,
            text_layer=text_layer(image.source for image in planned.images),
        )

    @one_prompt()
    def measure(
        self, given: PromptInput, with_previews: bool = False, max_tokens: int | None = None
    ) -> PromptSize:
        """Counts the prompt's tokens. Without previews, reads only headers and indexes."""
        _, planned = self._plan_prompt(given, max_tokens, must_fit=False)
        images = [
            ImageSize(*source.size, one.plan.rows, len(one.plan.item_rows), one.plan.grids)
            for source, one in planned.images
        ]
        videos = [
            VideoSize(*source.size, one.plan.rows, len(one.plan.frames))
            for source, one in planned.videos
        ]
        opened = [image.source for image in planned.images]
        if with_previews:
            charge_decoding(opened)
        previews = (preview_url(source, self.pixel_budget) for source in opened)
        return PromptSize(
            planned.token_ids,
            sum(one.planned.plan.rows for one in planned.media),
            images,
            planned.detail_reduced,
            list(previews) if with_previews else None,
            videos,
        )

    def load_tokenizer(self) -> Any:
        return self.family.load_tokenizer()

    @cached_property
    def _video(self) -> VideoProcessor:
        return load_video_processor(self.family)

    @property
    def _cache(self) -> MediaCache:
        return self.pixel_budget.cache if self.settings.image_limits.caches else MediaCache(0)

    def _plan_prompt(
        self, given: PromptInput, max_tokens: int | None, must_fit: bool
    ) -> tuple[PromptPlanner, PlannedPrompt]:
        family = self.family
        settings = self.settings
        if isinstance(given, Chat):
            template = given.chat_template or settings.chat_template or family.chat_template
            prompt = render_chat(given, template, family.markers, settings, lambda: self._video)
        else:
            prompt = read_prompt(given, settings, lambda: self._video)
        for image in prompt.images:
            image.check_options(family.option_names)
        planner = PromptPlanner(
            family, self._video if prompt.videos else None, settings, self._cache
        )
        token_ids = planner.tokenize(prompt)
        check_token_ids(token_ids, settings.vocab_size)
        return planner, planner.plan(prompt, token_ids, max_tokens, must_fit)

    def _items(self, media: list[Media], salt: str) -> list[EncoderItems]:
        """All decoding is announced before any is done."""
        cache = self._cache
        keys = [_cache_key(one, salt) if cache.capacity else None for one in media]
        for one, key in zip(media, keys, strict=True):
            if key not in cache:
                _charge(one)

        def items_of(one: Media, key: Hashable) -> EncoderItems:
            def make() -> EncoderItems:
                with self.pixel_budget.hold(one.source.decode_bytes):
                    return EncoderItems.of(self._pixels(one), one.planned.plan.item_rows)

            return cache.get(key, make, lambda: _cache_key(one, salt) == key)

        return list(map(items_of, media, keys))

    def _pixels(self, one: Media) -> Iterable[Pixels]:
        if not isinstance(one, PromptImage):
            return self._video.make_items(one.source, one.planned.plan)
        source = one.source
        plan = one.planned.plan
        if self.settings.image_limits.reduces_jpegs and source.decode_reduced:
            image = source.decode_reduced(self.family.filling_size(source.size, plan))
            return self.family.make_items(image, plan)
        return self.family.make_items(source.decode(), plan)


def _cache_key(one: Media, salt: str) -> Hashable:
    """A plan is all that a family's `make_items` knows of the request. None is not cached."""
    if (content := one.source.content_key()) is None:
        return None
    return content, salt, hashlib.sha256(pickle.dumps(one.planned.plan)).digest()


def _charge(one: Media) -> None:
    if isinstance(one, PromptImage):
        charge_decoding([one.source])
    else:
        cost.charge(one.source.decode_seconds(list(one.planned.plan.frames)))
    cost.charge(one.planned.plan.rows * cost.SECONDS_PER_IMAGE_TOKEN)
