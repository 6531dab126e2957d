"""The memory estimator and the engine builder for transformers' tower with our decoder."""

import logging
from dataclasses import replace

from foveate.models.errors import ModelError, UnsupportedVariantError
from foveate.models.families.registry import architecture_name
from foveate.models.files import ModelFiles
from foveate.models.hf_backend.miniature import TOLERANCE, logit_error
from foveate.models.hf_backend.model import model_class, read_config
from foveate.models.hf_backend.tower import TransformersTowerConfig
from foveate.models.loading.code_references import MODEL_CLASSES
from foveate.models.parallel import TPGroup
from foveate.processors.hf_backend.tower import TowerProcessor, largest_image_tokens
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import LoadedModel, PagedEngineBuilder, open_checkpoint
from foveate.workers.hf_backend.builder import stop_token_ids
from foveate.workers.memory.estimate import NativeMemoryEstimator, StepSize
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import MemoryPlan
from foveate.workers.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


class TowerMemoryEstimator(NativeMemoryEstimator):
    config: TransformersTowerConfig

    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        checkpoint = open_checkpoint(options, files)
        hf_config = read_config(files, options.hf_overrides)
        if files.classes.keys() & MODEL_CLASSES:
            # A short prompt cannot show what unknown code does with a long one.
            raise UnsupportedVariantError("The model is the checkpoint's own code.")
        if not files.has_weights and any(files.folder.glob("pytorch_model*.bin")):
            raise UnsupportedVariantError("The weights are pickled.")
        hf_class = model_class(files, hf_config)
        config = TransformersTowerConfig.of(checkpoint, hf_class, hf_config, options.max_model_len)
        if tokens := largest_image_tokens(files, options.mm_processor_kwargs or {}):
            config = replace(config, max_image_tokens=tokens)
        super().__init__(checkpoint, config)

    def prefill_graph_bytes(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup, step: StepSize
    ) -> int:
        """The tower runs eagerly."""
        return super().prefill_graph_bytes(options, hardware, tp_group, step._replace(tiles=0))


class TowerEngineBuilder(PagedEngineBuilder):
    """Raises `UnsupportedVariantError` unless the check of the miniature passes."""

    estimator: TowerMemoryEstimator
    processor: TowerProcessor
    _large_images = "A larger image is refused."

    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        self._use_estimator(TowerMemoryEstimator(options, files))
        if options.detail == "low":
            raise ModelError("transformers' processor cannot honour detail='low': leave it out.")
        config = self.estimator.config
        self.processor = TowerProcessor(files, config, self._settings(config.decoder.vocab_size))
        self._tokenizer = self.processor.tokenizer
        self._eos_ids = stop_token_ids(self._generation_eos_ids, config.hf_config, self._tokenizer)
        self._check()

    def _check(self) -> None:
        subject = f"With Foveate's decoder, {architecture_name(self.checkpoint.config)}"
        try:
            error = logit_error(self.estimator.config, self.processor.sample_prompt())
        except Exception as raised:
            logger.debug("The check of the miniature raised", exc_info=raised)
            cause = " ".join(str(raised).split()).rstrip(".")
            raise UnsupportedVariantError(
                f"{subject} fails the check at startup ({type(raised).__name__}: {cause})."
            ) from raised
        if error > TOLERANCE:
            raise UnsupportedVariantError(
                f"{subject} differs from transformers' own forward pass, by {error:.2g} in a logit."
            )

    def _shared_plan(self, loaded: list[LoadedModel]) -> MemoryPlan:
        """A request's options may ask for more tokens than planned, unless memory is short."""
        plan = super()._shared_plan(loaded)
        is_short = (plan.max_item_rows or 0) < self.estimator.max_item_rows
        return plan if is_short else replace(plan, max_item_rows=None)

    def _make_scheduler(self, plan: MemoryPlan, model: LoadedModel) -> Scheduler:
        logger.info(
            "%s runs with transformers' processor and vision tower, and Foveate's decoder.",
            architecture_name(self.checkpoint.config),
        )
        return super()._make_scheduler(plan, model)
