"""The engine builder of the transformers backend."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import replace

from foveate.models.families.registry import architecture_name
from foveate.models.files import ModelFiles
from foveate.models.hf_backend import model as transformers_model
from foveate.models.hf_backend.model import decoder_value
from foveate.processors.hf_backend import TransformersProcessor
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import EngineBuilder, LoadedModel
from foveate.workers.engine.core import EngineCore
from foveate.workers.engine.detokenizer import TokenDecoder
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.executor import Executor
from foveate.workers.hf_backend.estimate import TransformersMemoryEstimator
from foveate.workers.hf_backend.scheduler import BatchLimits, StaticBatchScheduler
from foveate.workers.memory.plan import check_context

logger = logging.getLogger(__name__)

_PROMPT_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 16384}


class TransformersEngineBuilder(EngineBuilder):
    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        estimator = TransformersMemoryEstimator(options, files)
        self.estimator = estimator
        config = estimator.config
        check_context(options, estimator.max_positions)
        vocab_size = decoder_value(config, "vocab_size") or 2**31
        settings = self._settings(options.max_model_len or estimator.max_positions, vocab_size)
        self._processor = TransformersProcessor(files, config, settings)

        tokenizer = self._processor.tokenizer
        stated = self._generation_config.ids("eos_token_id") or decoder_value(
            config, "eos_token_id"
        )
        stated = [stated] if isinstance(stated, int) else stated or ()
        self._eos_ids = frozenset(n for n in (*stated, tokenizer.eos_id) if n is not None)
        accepted = inspect.signature(transformers_model.model_class(files, config).forward)
        can_pad = {"attention_mask", "position_ids"} <= accepted.parameters.keys()
        self._pad_id = (tokenizer.pad_id or tokenizer.eos_id or 0) if can_pad else None

    def prompt_processor(self) -> TransformersProcessor:
        return self._processor

    def build(self, executor: Executor, loaded: Sequence[LoadedModel]) -> LLMEngine:
        logger.warning(
            "%s runs through transformers. This is the slower path: it has no tuned kernels or "
            "caches, and a request waits for the batch before it.",
            architecture_name(self.checkpoint.config),
        )
        device_type = loaded[0].device_type
        longest = self._shared_plan(loaded).max_model_len
        self._processor.settings = replace(self._processor.settings, max_model_len=longest)
        limits = BatchLimits(
            rows=self.options.max_num_seqs,
            prompt_tokens=_PROMPT_TOKENS_PER_BATCH[device_type],
            pad_id=self._pad_id,
        )
        decoder = TokenDecoder(self._processor.tokenizer)
        core = EngineCore(StaticBatchScheduler(limits), executor, decoder, self._eos_ids, longest)
        return self._make_engine(self._processor, core, device_type)
