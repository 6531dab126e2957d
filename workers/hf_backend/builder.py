"""The engine builder of the transformers backend."""

import inspect
import logging
from typing import Any

from foveate.models.families.registry import architecture_name
from foveate.models.files import ModelFiles
from foveate.models.hf_backend.model import decoder_value, model_class
from foveate.processors.hf_backend.processor import TransformersProcessor
from foveate.processors.tokenizer import Tokenizer
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import EngineBuilder, LoadedModel
from foveate.workers.hf_backend.estimate import TransformersMemoryEstimator
from foveate.workers.hf_backend.scheduler import StaticBatchScheduler
from foveate.workers.memory.plan import MemoryPlan, check_context

logger = logging.getLogger(__name__)

_PROMPT_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 16384}
# Their positions count images across the batch, so an answer would depend on the other requests.
_UNBATCHED_MODEL_TYPES = ("hunyuan_vl",)


def stop_token_ids(generation: frozenset[int], config: Any, tokenizer: Tokenizer) -> frozenset[int]:
    """As in transformers, the top level of the config wins over its text model."""
    stated = generation or getattr(config, "eos_token_id", None)
    if stated is None:
        stated = decoder_value(config, "eos_token_id")
    stated = [stated] if isinstance(stated, int) else stated or ()
    return frozenset(n for n in (*stated, tokenizer.eos_id) if n is not None)


class TransformersEngineBuilder(EngineBuilder):
    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        self.estimator = TransformersMemoryEstimator(options, files)
        config = self.estimator.config
        check_context(options, self.estimator.max_positions)
        settings = self._settings(vocab_size=decoder_value(config, "vocab_size") or 2**31)
        self.processor = TransformersProcessor(files, config, settings)
        self._tokenizer = self.processor.tokenizer

        self._max_rows = 1 if config.model_type in _UNBATCHED_MODEL_TYPES else options.max_num_seqs
        self._eos_ids = stop_token_ids(self._generation_eos_ids, config, self._tokenizer)
        accepted = inspect.signature(model_class(files, config).forward)
        can_pad = {"attention_mask", "position_ids"} <= accepted.parameters.keys()
        self._pad_id = (self._tokenizer.pad_id or self._tokenizer.eos_id or 0) if can_pad else None

    def _make_scheduler(self, plan: MemoryPlan, model: LoadedModel) -> StaticBatchScheduler:
        logger.warning(
            "%s runs through transformers. This is the slower path: it has no tuned kernels or "
            "caches, and a request waits for the batch before it.",
            architecture_name(self.checkpoint.config),
        )
        if self.options.speculative.ngram:
            logger.warning("speculative_config has no effect: this backend verifies no drafts.")
        return StaticBatchScheduler(
            self._max_rows, _PROMPT_TOKENS_PER_BATCH[model.device_type], self._pad_id
        )
