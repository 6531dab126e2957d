"""The blueprint of the transformers back end."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

from foveate.models import transformers_model
from foveate.models.architectures import architecture_name
from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles
from foveate.processors.transformers_processor import TransformersProcessor
from foveate.workers.blueprint import Blueprint
from foveate.workers.detokenizer import TokenTexts
from foveate.workers.engine import ThreadedEngine
from foveate.workers.generate_batcher import BatchLimits, GenerateBatcher
from foveate.workers.loading import Loaded
from foveate.workers.memory import check_context
from foveate.workers.options import EngineOptions
from foveate.workers.step import Executor

logger = logging.getLogger(__name__)

_PROMPT_TOKENS_A_BATCH = {"cpu": 4096, "cuda": 16384}
# Each is refused when it is set, unless it turns its feature off.
_NATIVE_ONLY = (
    "block_size",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tiles",
    "max_num_batched_tokens",
    "mm_processor_cache_gb",
)


class TransformersBlueprint(Blueprint):
    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        config = transformers_model.read_config(files, options.hf_overrides)
        _check_options(options)
        limit = _decoder_value(config, "max_position_embeddings")
        limit = limit or options.max_model_len
        if limit is None:
            raise ModelError("This model's config does not state its context: give max_model_len.")
        check_context(options, limit)
        self._max_model_len: int = options.max_model_len or limit
        vocab_size = _decoder_value(config, "vocab_size") or 2**31
        settings = self._settings(self._max_model_len, vocab_size)
        self._processor = TransformersProcessor(files, config, settings)

        tokenizer = self._processor.tokenizer
        stated = self._generation.ids("eos_token_id") or _decoder_value(config, "eos_token_id")
        stated = [stated] if isinstance(stated, int) else stated or ()
        self._eos_ids = frozenset(n for n in (*stated, tokenizer.eos_id) if n is not None)
        accepted = inspect.signature(transformers_model.model_class(files, config).forward)
        can_pad = {"attention_mask", "position_ids"} <= accepted.parameters.keys()
        self._pad_id = (tokenizer.pad_id or tokenizer.eos_id or 0) if can_pad else None

    def prompt_processor(self) -> TransformersProcessor:
        return self._processor

    def engine(self, executor: Executor, loaded: Sequence[Loaded]) -> ThreadedEngine:
        logger.warning(
            "%s runs through transformers. This is the slower path: it has no tuned kernels or "
            "caches, and a request waits for the batch before it.",
            architecture_name(self.checkpoint.config),
        )
        device_type = loaded[0].device_type
        limits = BatchLimits(
            rows=self.options.max_num_seqs,
            prompt_tokens=_PROMPT_TOKENS_A_BATCH[device_type],
            pad_id=self._pad_id,
        )
        texts = TokenTexts(self._processor.tokenizer)
        batcher = GenerateBatcher(limits, executor, texts, self._eos_ids, self._max_model_len)
        return self._assemble(self._processor, batcher, device_type)


def _check_options(options: EngineOptions) -> None:
    refused = [name for name in _NATIVE_ONLY if getattr(options, name)]
    refused += ["detail='low'"] * (options.detail == "low")
    if refused:
        raise ModelError(
            f"This model runs through transformers, which cannot honour {', '.join(refused)}: "
            "leave that out. max_num_seqs and max_model_len bound its memory."
        )


def _decoder_value(config: Any, key: str) -> Any:
    """Checkpoints with their own code keep the decoder's config under names of their own."""
    nested = (getattr(config, name, None) for name in ("llm_config", "language_config"))
    for section in (config.get_text_config(decoder=True), *nested, config):
        value = section.get(key) if isinstance(section, dict) else getattr(section, key, None)
        if value is not None:
            return value
    return None
