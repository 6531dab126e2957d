"""What `foveate plan` reports: the memory plan and an image's cost, computed without weights."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles, resolve_files
from foveate.processors.families.base import load_family_processor
from foveate.processors.hf_backend.tower import TowerProcessor
from foveate.processors.image_planner import ImagePlanner
from foveate.processors.layout import Size
from foveate.processors.settings import ProcessorSettings
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import NativeEngineBuilder
from foveate.workers.hf_backend.tower import TowerEngineBuilder
from foveate.workers.loading import make_estimator
from foveate.workers.memory.advice import find_suggestions, shortfall
from foveate.workers.memory.estimate import MemoryEstimator, NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import check_context, plan_memory
from foveate.workers.startup import with_backend


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageCost:
    width: int
    height: int
    tiles: int
    tokens: int
    kv_bytes: int
    detail_reduced: bool
    fits: bool  # in the context, with a token to spare


class _Backend(NamedTuple):
    estimator: MemoryEstimator
    tower_processor: TowerProcessor | None = None


def _checked_backend(options: EngineOptions, files: ModelFiles) -> _Backend:
    """Reads the configs as the engine does, so that it chooses the same backend."""
    if files.transformers_tower:
        # A context that is too long is part of the report, and must not change the backend.
        longest = make_estimator(options, files).max_positions
        context = min(options.max_model_len or longest, longest)
        builder = TowerEngineBuilder(replace(options, max_model_len=context), files)
        return _Backend(builder.estimator, builder.processor)
    estimator = make_estimator(options, files)
    if not isinstance(estimator, NativeMemoryEstimator):
        return _Backend(estimator)
    load_family_processor(estimator.checkpoint, estimator.config)
    if options.hf_overrides:
        # Without a tokenizer, only the model's keys can be checked.
        if any(files.folder.glob("tokenizer.*")):
            NativeEngineBuilder(replace(options, max_model_len=None), files)
        else:
            estimator.checkpoint.check_overrides()
    return _Backend(estimator)


class PlanReport:
    def __init__(
        self, options: EngineOptions, hardware: Hardware, image: Size | None = None
    ) -> None:
        self.options = options
        self.hardware = hardware
        self.estimator, self._processor = with_backend(options, resolve_files, _checked_backend)

        tp_group = self.estimator.largest_rank(options.tensor_parallel_size)
        self.plan = plan_memory(self.estimator, options, hardware, tp_group)
        # On Ray, other workers may share a CPU's memory.
        shared = replace(hardware, shares_host=True)
        self.context_on_ray = plan_memory(self.estimator, options, shared, tp_group).max_model_len
        try:
            check_context(options, self.estimator.max_positions)
            self.problem = None if self.plan.fits else shortfall(self.plan, options, hardware)
        except ModelError as error:
            self.problem = str(error)
        self.suggestions = (
            [] if self.plan.fits else find_suggestions(self.estimator, options, hardware)
        )
        self.image = image and self._image_cost(image)

    @property
    def max_image_tokens(self) -> int | None:
        """The limit on one image, if memory makes it less than the model and the context allow."""
        limit = self.plan.max_item_rows
        return limit if limit and limit < self.estimator.max_item_rows else None

    @property
    def checkpoint_quantization(self) -> str | None:
        """Such as "awq int4", for a quantized checkpoint of a native model."""
        if not isinstance(self.estimator, NativeMemoryEstimator):
            return None
        quant_format = self.estimator.config.quant_format
        return quant_format.summary if quant_format else None

    def as_json(self) -> dict[str, Any]:
        options = self.options
        plan = self.plan
        return {
            "model": options.model,
            "device": self.hardware.device_type,
            "dtype": str(self.hardware.dtype(options)).removeprefix("torch."),
            "quantization": options.quantization,
            "checkpoint_quantization": self.checkpoint_quantization,
            "tensor_parallel_size": options.tensor_parallel_size,
            "fits": plan.fits,
            "max_model_len": plan.max_model_len,
            "model_context": self.estimator.max_positions,
            "max_image_tokens": self.max_image_tokens,
            "kv_bytes_per_token": plan.kv_bytes_per_token,
            "kv_cache_tokens": plan.blocks * options.kv_block_size,
            "max_num_batched_tokens": plan.step.tokens if self.estimator.is_paged else None,
            "max_num_batched_tiles": plan.tiles_per_step(options)
            if self.estimator.is_paged
            else None,
            **{name: value for name, value in asdict(plan).items() if name.endswith("_bytes")},
            "total_bytes": plan.total_bytes,
            "problem": self.problem,
            "suggestions": [suggestion._asdict() for suggestion in self.suggestions],
            "image": self.image and asdict(self.image),
        }

    def _image_cost(self, size: Size) -> ImageCost:
        if not isinstance(self.estimator, NativeMemoryEstimator):
            raise ModelError(
                "This model runs through transformers, whose processor counts an image's tokens "
                "only from its pixels: leave out --image."
            )
        context = self.plan.max_model_len
        width, height = size
        if self._processor is not None:
            tokens = self._processor.image_tokens(size)
            return ImageCost(
                width=width,
                height=height,
                tiles=1,
                tokens=tokens,
                kv_bytes=tokens * self.plan.kv_bytes_per_token,
                detail_reduced=False,
                fits=tokens < context and tokens <= (self.plan.max_item_rows or tokens),
            )
        family = load_family_processor(self.estimator.checkpoint, self.estimator.config)
        settings = ProcessorSettings(
            max_model_len=context,
            max_item_rows=self.plan.max_item_rows,
            vocab_size=self.estimator.config.decoder.vocab_size,
        )
        given = settings.options(self.options.mm_processor_kwargs or {}, family.option_names)
        planner = ImagePlanner(family, settings)
        image = planner.plan(size, self.options.detail, 1, given)
        planner.fit_context(0, [image], max_tokens=None)
        return ImageCost(
            width=width,
            height=height,
            tiles=len(image.plan.item_rows),
            tokens=image.tokens,
            kv_bytes=image.tokens * self.plan.kv_bytes_per_token,
            detail_reduced=image.reduced,
            fits=image.tokens < context and settings.can_encode(image.plan.item_rows),
        )
