"""Chooses each image's or video's plan: by `detail`, the context and the encoder's limit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.families.base import FamilyProcessor, Options
from foveate.processors.families.video import VideoPlan, VideoProcessor
from foveate.processors.layout import ImagePlan, Size
from foveate.processors.media.video.videos import OpenedVideo
from foveate.processors.prompts import Detail
from foveate.processors.settings import ProcessorSettings

_MAX_LISTED_IMAGES = 16
_LOW_DETAIL_FRAME_ROWS = 256

Plan = TypeVar("Plan", ImagePlan, VideoPlan)


@dataclass(slots=True, eq=False)
class Planned(Generic[Plan]):
    plan: Plan
    tokens: int  # in the prompt, with any markers around its tiles
    coarser_plans: Iterator[Plan]  # empty unless detail is 'auto'
    count_tokens: Callable[[Plan], int]
    reduced: bool = False


class _Reduction(NamedTuple):
    image: Planned[Any]
    plan: ImagePlan | VideoPlan
    saved_tokens: int


@dataclass(frozen=True, slots=True)
class ImagePlanner:
    family: FamilyProcessor[Any]
    settings: ProcessorSettings

    def plan(
        self, size: Size, detail: Detail | None, image_count: int, options: Options
    ) -> Planned[ImagePlan]:
        """The finest plan that `detail` allows, and with 'auto' that the encoder can take."""
        detail = detail or self.settings.detail
        plans = self.family.candidate_plans(size, image_count, options)
        if detail == "low":
            wanted = self.family.low_detail_plan(size, image_count, options)
        else:
            wanted = next(plans)
        cost.charge(len(wanted.layout) * cost.SECONDS_PER_TOKEN)
        return self._encodable(wanted, plans, detail, self.family.token_count)

    def plan_video(
        self,
        processor: VideoProcessor,
        video: OpenedVideo,
        detail: Detail | None,
        options: Options,
        count_tokens: Callable[[VideoPlan], int],
    ) -> Planned[VideoPlan]:
        detail = detail or self.settings.detail
        plans = processor.candidate_plans(video, options, self.settings.max_item_rows or math.inf)
        if detail == "low":
            wanted = processor.low_detail_plan(video, options, _LOW_DETAIL_FRAME_ROWS)
        else:
            wanted = next(plans)
        return self._encodable(wanted, plans, detail, count_tokens)

    def _encodable(
        self,
        wanted: Plan,
        plans: Iterator[Plan],
        detail: Detail,
        count_tokens: Callable[[Plan], int],
    ) -> Planned[Plan]:
        coarser = plans if detail == "auto" else iter(())
        plan = wanted
        if not self.settings.can_encode(plan.item_rows):
            plan = next((p for p in coarser if self.settings.can_encode(p.item_rows)), plan)
        return Planned(plan, count_tokens(plan), coarser, count_tokens, plan is not wanted)

    def fit_context(
        self, text_tokens: int, images: Sequence[Planned[Any]], max_tokens: int | None
    ) -> None:
        """Reduces `auto` images until there is room for the answer, as far as they allow."""
        limit = self.settings.max_model_len
        room = self.settings.answer_room(max_tokens)
        total = text_tokens + sum(image.tokens for image in images)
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
            step.image.tokens -= step.saved_tokens
            total -= step.saved_tokens

    def check_fit(self, text_tokens: int, images: Sequence[Planned[Any]]) -> None:
        limit = self.settings.max_model_len
        if (total := text_tokens + sum(image.tokens for image in images)) >= limit:
            stills = [one.tokens for one in images if isinstance(one.plan, ImagePlan)]
            videos = [one for one in images if isinstance(one.plan, VideoPlan)]
            counts = "".join(f", {tokens} for image {n}" for n, tokens in enumerate(stills, 1))
            if len(stills) > _MAX_LISTED_IMAGES:
                counts = f", {sum(stills)} for {len(stills)} images or pages"
            if videos:
                frames = sum(len(video.plan.frames) for video in videos)
                counts += f", {sum(video.tokens for video in videos)} for {frames} frames of video"
            raise RequestError(
                f"The prompt takes {total} tokens ({text_tokens} of text{counts}), which "
                f"leaves no room for an answer in max_model_len={limit}. Shorten the text, "
                f"send fewer {'frames' if videos else 'images'} or detail='low', or raise "
                "max_model_len.",
                code=ErrorCode.PROMPT_TOO_LONG,
            )

    def _reductions(self, images: Sequence[Planned[Any]]) -> Iterator[_Reduction]:
        """Every step down to the coarsest plans. Each reduces the image with the most tokens."""
        tokens = {image: image.tokens for image in images}
        rows = {image: image.plan.rows for image in images}
        while tokens:
            image = max(tokens, key=tokens.__getitem__)
            plan = next((p for p in image.coarser_plans if p.rows < rows[image]), None)
            if plan is None:
                del tokens[image]
                continue
            cost.charge(plan.rows * cost.SECONDS_PER_TOKEN)
            count = image.count_tokens(plan)
            yield _Reduction(image, plan, tokens[image] - count)
            tokens[image] = count
            rows[image] = plan.rows
