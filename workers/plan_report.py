"""What `foveate plan` reports: the memory plan and an image's cost, computed without weights."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from foveate.models.errors import ModelError
from foveate.models.families.loader import read_model_config
from foveate.models.files import ModelFiles, resolve_files
from foveate.processors.families.registry import read_family_processor
from foveate.processors.layout import Size
from foveate.processors.processor import ProcessorSettings
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import NativeEngineBuilder, open_checkpoint
from foveate.workers.loading import make_estimator
from foveate.workers.memory.advice import Suggestion, find_suggestions, shortfall
from foveate.workers.memory.estimate import largest_rank
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import MemoryPlan, check_context, plan_memory


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageCost:
    width: int
    height: int
    tiles: int
    tokens: int
    kv_bytes: int
    detail_reduced: bool
    fits: bool  # in the context, with a token to spare


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanReport:
    options: EngineOptions
    hardware: Hardware
    plan: MemoryPlan
    model_context: int
    context_on_ray: int  # where other workers may share a CPU's memory
    is_native: bool
    problem: str | None
    suggestions: list[Suggestion]
    image: ImageCost | None

    def as_json(self) -> dict[str, Any]:
        options = self.options
        plan = self.plan
        sizes = {name: value for name, value in asdict(plan).items() if name.endswith("_bytes")}
        return {
            "model": options.model,
            "device": self.hardware.device_type,
            "dtype": str(self.hardware.dtype(options)).removeprefix("torch."),
            "quantization": options.quantization,
            "tensor_parallel_size": options.tensor_parallel_size,
            "fits": plan.fits,
            "max_model_len": plan.max_model_len,
            "model_context": self.model_context,
            "kv_bytes_per_token": plan.kv_bytes_per_token,
            "kv_cache_tokens": plan.blocks * options.kv_block_size,
            "max_num_batched_tokens": plan.step.tokens if self.is_native else None,
            "max_num_batched_tiles": self.tiles_a_step if self.is_native else None,
            **sizes,
            "total_bytes": plan.total_bytes,
            "problem": self.problem,
            "suggestions": [suggestion._asdict() for suggestion in self.suggestions],
            "image": self.image and asdict(self.image),
        }

    @property
    def tiles_a_step(self) -> int:
        options = self.options
        return options.max_num_batched_tiles or self.plan.step.tiles * options.tensor_parallel_size


def plan_report(
    options: EngineOptions, hardware: Hardware, image: Size | None = None
) -> PlanReport:
    files = resolve_files(replace(options.file_request, weights=False))
    estimator = make_estimator(options, files)
    if files.native and options.hf_overrides:
        _check_overrides(options, files)
    tp_group = largest_rank(estimator, options)
    plan = plan_memory(estimator, options, hardware, tp_group)
    on_ray = plan_memory(estimator, options, replace(hardware, shares_host=True), tp_group)
    try:
        check_context(options, estimator.max_positions)
        problem = None if plan.fits else shortfall(plan, options, hardware)
    except ModelError as error:
        problem = str(error)
    return PlanReport(
        options=options,
        hardware=hardware,
        plan=plan,
        model_context=estimator.max_positions,
        context_on_ray=on_ray.max_model_len,
        is_native=files.native,
        problem=problem,
        suggestions=[] if plan.fits else find_suggestions(estimator, options, hardware),
        image=image and _image_cost(options, files, plan, image),
    )


def _check_overrides(options: EngineOptions, files: ModelFiles) -> None:
    """Checks as the engine does. Without tokenizer files, only the model's keys can be checked."""
    if any(files.folder.glob("tokenizer.*")):
        NativeEngineBuilder(replace(options, max_model_len=None), files)
    else:
        read_model_config(checkpoint := open_checkpoint(options, files))
        checkpoint.check_overrides()


def _image_cost(
    options: EngineOptions, files: ModelFiles, plan: MemoryPlan, size: Size
) -> ImageCost:
    if not files.native:
        raise ModelError(
            "This model runs through transformers, whose processor counts an image's tokens only "
            "from its pixels: leave out --image."
        )
    checkpoint = open_checkpoint(options, files)
    config = read_model_config(checkpoint)
    family = read_family_processor(checkpoint, config)
    settings = ProcessorSettings(
        max_model_len=plan.max_model_len, vocab_size=config.decoder.vocab_size
    )
    given = settings.options(options.mm_processor_kwargs or {}, family.option_names)
    tilings = list(family.plans(size, 1, given))
    allowed = {"auto": tilings, "high": tilings[:1], "low": tilings[-1:]}[options.detail]
    chosen = next((t for t in allowed if family.token_count(t) < plan.max_model_len), allowed[0])
    tokens = family.token_count(chosen)
    return ImageCost(
        width=size[0],
        height=size[1],
        tiles=len(chosen.tile_rows),
        tokens=tokens,
        kv_bytes=tokens * plan.kv_bytes_per_token,
        detail_reduced=tokens != family.token_count(allowed[0]),
        fits=tokens < plan.max_model_len,
    )
