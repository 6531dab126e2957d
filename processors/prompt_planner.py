"""Tokenizes a prompt and fits its images and videos to the context, without decoding them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from foveate.processors import cost
from foveate.processors.errors import RequestError
from foveate.processors.families.base import FamilyProcessor
from foveate.processors.families.video import VideoPlan, VideoProcessor
from foveate.processors.image_planner import ImagePlanner, Planned
from foveate.processors.layout import ImagePlan
from foveate.processors.media.admission import open_images
from foveate.processors.media.cache import MediaCache
from foveate.processors.media.images import OpenedImage
from foveate.processors.media.video.videos import OpenedVideo, open_video
from foveate.processors.prompts import Prompt, VideoInput
from foveate.processors.settings import ProcessorSettings


class PromptImage(NamedTuple):
    source: OpenedImage
    planned: Planned[ImagePlan]


class PromptVideo(NamedTuple):
    source: OpenedVideo
    planned: Planned[VideoPlan]


Media = PromptImage | PromptVideo


class PlannedPrompt(NamedTuple):
    prompt: Prompt
    token_ids: list[int]
    media: list[Media]  # in the order of the prompt's tags

    @property
    def images(self) -> list[PromptImage]:
        return [one for one in self.media if isinstance(one, PromptImage)]

    @property
    def videos(self) -> list[PromptVideo]:
        return [one for one in self.media if isinstance(one, PromptVideo)]

    @property
    def detail_reduced(self) -> bool:
        return any(one.planned.reduced for one in self.media)


@dataclass(frozen=True, slots=True)
class PromptPlanner:
    family: FamilyProcessor[Any]
    video: VideoProcessor | None  # None if the prompt has no videos
    settings: ProcessorSettings
    cache: MediaCache

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Token ids with one image token for each image. Checks the tags."""
        if isinstance(prompt.content, list):
            if prompt.videos:
                raise RequestError("A video needs text: give 'prompt', not 'prompt_token_ids'.")
            return prompt.content
        family = self.family
        self.settings.check_characters(len(prompt.content), family.tokenizer)
        _check_tags(prompt, "image", len(prompt.images), family.image_tag, family.image_tag_example)
        if self.video:
            _check_tags(prompt, "video", len(prompt.videos), self.video.tag, self.video.tag_example)
        return self._encode(prompt, prompt.content)

    def plan(
        self, prompt: Prompt, token_ids: list[int], max_tokens: int | None, must_fit: bool
    ) -> PlannedPrompt:
        """`token_ids` are from `tokenize`."""
        planner = ImagePlanner(self.family, self.settings)
        images = self._plan_images(prompt, planner)
        found = token_ids.count(self.family.image_token_id)
        may_be_expanded = isinstance(prompt.content, list)
        if may_be_expanded and found == sum(image.planned.plan.rows for image in images):
            if must_fit:
                planner.check_fit(len(token_ids), [])
            return PlannedPrompt(prompt, token_ids, [*images])
        if found != len(images):
            raise RequestError(
                f"The prompt holds {found} {self.family.image_token} tokens for {len(images)} "
                "images. Give a prompt string with no image tokens but one tag for each image, "
                f"as {self.family.image_tag_example}: the engine expands them."
            )
        videos = [self._plan_video(prompt, video, planner) for video in prompt.videos]
        media = self._in_order(prompt, images, videos)
        planned: list[Planned[Any]] = [one.planned for one in media]

        def text_tokens(written: list[int]) -> int:
            in_videos = (self._text_length(video.planned.plan) for video in videos)
            return len(written) - len(images) - sum(in_videos)

        written = self._written_out(prompt, images, videos) or token_ids
        planner.fit_context(text_tokens(written), planned, max_tokens)
        if any(one.reduced for one in planned):
            written = self._written_out(prompt, images, videos) or token_ids
        if must_fit:
            planner.check_fit(text_tokens(written), planned)
        placeholder_ids = self.placeholder_ids
        placeholders = self._placeholders(media)
        expanded = [
            one
            for token in written
            for one in (next(placeholders) if token in placeholder_ids else (token,))
        ]
        return PlannedPrompt(prompt, expanded, media)

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The tokens whose embeddings come from the tower. The last is that of video."""
        video = [self.family.tokenizer.require(self.video.token)] if self.video else []
        return (self.family.image_token_id, *video)

    def _plan_images(self, prompt: Prompt, planner: ImagePlanner) -> list[PromptImage]:
        count = len(prompt.images)
        shared = self.settings.options(prompt.mm_processor_kwargs, self.family.all_option_names)
        options = [{**shared, **image.options} for image in prompt.images]
        sizers = [partial(self.family.page_size, image_count=count, options=o) for o in options]
        sources = [image.source for image in prompt.images]
        opened = open_images(sources, self.settings.image_limits, sizers)
        images = [
            PromptImage(source, planner.plan(source.size, image.detail, count, own))
            for source, image, own in zip(opened, prompt.images, options, strict=True)
        ]
        is_text = isinstance(prompt.content, str)
        order = self.family.image_order(str(prompt.content)) if is_text else range(count)
        return [images[number] for number in order]

    def _plan_video(self, prompt: Prompt, given: VideoInput, planner: ImagePlanner) -> PromptVideo:
        assert self.video
        given.check_options(self.family.all_option_names)
        options = self.video.merge_options(
            self.settings.mm_processor_kwargs, prompt.mm_processor_kwargs, given.options
        )
        opened = open_video(given.source, self.settings.image_limits, self.cache)
        if not opened.has_rate and "fps" in options:  # as in vLLM, it is then the frames' own
            opened = opened.at_rate(options.pop("fps"))

        token = self.video.token

        def count_tokens(plan: VideoPlan) -> int:
            return self._text_length(plan) - plan.text.count(token) + plan.rows

        planned = planner.plan_video(self.video, opened, given.detail, options, count_tokens)
        return PromptVideo(opened, planned)

    def _in_order(
        self, prompt: Prompt, images: list[PromptImage], videos: list[PromptVideo]
    ) -> list[Media]:
        if not self.video:
            return [*images]
        tags = (self.family.image_tag, self.video.tag)
        starts = [match.start() for tag in tags for match in tag.finditer(str(prompt.content))]
        by_start: dict[int, Media] = dict(zip(starts, (*images, *videos), strict=True))
        return [by_start[start] for start in sorted(starts)]

    def _written_out(
        self, prompt: Prompt, images: list[PromptImage], videos: list[PromptVideo]
    ) -> list[int] | None:
        """The tokens with the family's words for each image and video. None if it has none.

        Those words are tokenized with the prompt's own, since they may merge.
        """
        before = [self.family.text_before(image.planned.plan) for image in images]
        if not (any(before) or videos) or not isinstance(prompt.content, str):
            return None
        text = self.family.image_tag.sub(lambda tag: before.pop(0) + tag[0], prompt.content)
        if self.video:
            texts = (video.planned.plan.text for video in videos)
            text = self.video.tag.sub(lambda _: next(texts), text)
        return self._encode(prompt, text)

    def _placeholders(self, media: list[Media]) -> Iterator[list[int]]:
        for one in media:
            if isinstance(one, PromptImage):
                yield self.family.image_token_ids(one.planned.plan)
            elif self.video:
                plan = one.planned.plan
                count = plan.text.count(self.video.token)
                yield from [[self.placeholder_ids[-1]] * (plan.rows // count)] * count

    def _text_length(self, plan: VideoPlan) -> int:
        cost.charge(len(plan.text) * cost.SECONDS_PER_CHARACTER)
        return len(self.family.tokenize(plan.text, add_special_tokens=False))

    def _encode(self, prompt: Prompt, text: str) -> list[int]:
        token_ids = self.family.tokenize(text, prompt.add_special_tokens)
        # If the template writes the BOS token, the tokenizer adds a second one.
        if prompt.from_chat and token_ids[:2] == [self.family.tokenizer.bos_id] * 2:
            del token_ids[0]
        return token_ids


def _check_tags(prompt: Prompt, kind: str, count: int, tag: re.Pattern[str], example: str) -> None:
    if (tags := len(tag.findall(str(prompt.content)))) != count:
        is_image = kind == "image"
        fix = f"write one tag for each {'image or page' if is_image else kind}, as {example}"
        if prompt.from_chat:
            fix = f"the chat template must place each {kind}, so give them in user messages"
        counted = f"image tags for {count} images" if is_image else f"video tags for {count} videos"
        raise RequestError(f"The prompt has {tags} {counted}: {fix}.")
