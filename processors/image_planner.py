"""Chooses each image's plan from its size: by `detail`, the context and the encoder's limit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.families.base import FamilyProcessor, Options
from foveate.processors.layout import (
    ImagePlan,
    Size,
)
from foveate.processors.prompts import (
    Detail,
)
from foveate.processors.settings import ProcessorSettings

_MAX_LISTED_IMAGES = 16


@dataclass(slots=True, eq=False)
class PlannedImage:
    plan: ImagePlan
    tokens: int  # in the prompt, with any markers around its tiles
    coarser_plans: Iterator[ImagePlan]  # empty unless detail is 'auto'
    reduced: bool = False


class _Reduction(NamedTuple):
    image: PlannedImage
    plan: ImagePlan
    saved_tokens: int


@dataclass(frozen=True, slots=True)
class ImagePlanner:
    family: FamilyProcessor[Any]
    settings: ProcessorSettings

    def plan(
        self, size: Size, detail: Detail | None, image_count: int, options: Options
    ) -> PlannedImage:
        """The finest plan that `detail` allows, and with 'auto' that the encoder can take."""
        detail = detail or self.settings.detail
        plans = self.family.candidate_plans(size, image_count, options)
        if detail == "low":
            wanted = self.family.low_detail_plan(size, image_count, options)
        else:
            wanted = next(plans)
        cost.charge(len(wanted.layout) * cost.SECONDS_PER_TOKEN)
        coarser = plans if detail == "auto" else iter(())
        plan = wanted
        if not self.settings.can_encode(plan.item_rows):
            plan = next((p for p in coarser if self.settings.can_encode(p.item_rows)), plan)
        return PlannedImage(plan, self.family.token_count(plan), coarser, plan is not wanted)

    def fit_context(
        self, text_tokens: int, images: list[PlannedImage], max_tokens: int | None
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

    def check_fit(self, text_tokens: int, images: list[PlannedImage]) -> None:
        limit = self.settings.max_model_len
        if (total := text_tokens + sum(image.tokens for image in images)) >= limit:
            counts = "".join(f", {image.tokens} for image {n}" for n, image in enumerate(images, 1))
            if len(images) > _MAX_LISTED_IMAGES:
                counts = f", {total - text_tokens} for {len(images)} images or pages"
            raise RequestError(
                f"The prompt takes {total} tokens ({text_tokens} of text{counts}), which "
                f"leaves no room for an answer in max_model_len={limit}. Shorten the text, "
                "send fewer images or detail='low', or raise max_model_len.",
                code=ErrorCode.PROMPT_TOO_LONG,
            )

    def _reductions(self, images: list[PlannedImage]) -> Iterator[_Reduction]:
        """Every step down to the coarsest plans. Each reduces the image with the most tokens."""
        tokens = {image: image.tokens for image in images}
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
