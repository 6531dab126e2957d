"""Everything about an engine but its weights. Making a blueprint checks the options."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

from foveate.models.families.loader import read_model_config
from foveate.models.files import ModelFiles
from foveate.models.loading.config import Config
from foveate.processors.chat import given_template
from foveate.processors.families.registry import load_family_processor
from foveate.processors.processor import Processor, ProcessorSettings, PromptProcessor
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.config.sampling_params import default_sampling_params
from foveate.workers.engine.batching import Batching
from foveate.workers.engine.core import Batcher
from foveate.workers.engine.detokenizer import TokenTexts
from foveate.workers.engine.engine import ThreadedEngine
from foveate.workers.engine.input_threads import InputThreads
from foveate.workers.engine.overlap import OverlappingBatcher
from foveate.workers.loading import LoadedModel, open_checkpoint
from foveate.workers.memory.advice import readable, require_fit
from foveate.workers.memory.estimate import MemoryEstimator, NativeMemoryEstimator, largest_rank
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.machine import usable_cores
from foveate.workers.memory.plan import MemoryPlan, check_context, smallest_plan
from foveate.workers.scheduler.scheduler import Scheduler, SchedulerConfig
from foveate.workers.step import Executor

logger = logging.getLogger(__name__)

_LOOK_AHEAD_BYTES = {"cpu": GIB // 16, "cuda": GIB}


class EngineBuilder(ABC):
    config_summary = ""  # what every rank must have read too
    estimator: MemoryEstimator

    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        self.options, self.checkpoint = options, open_checkpoint(options, files)
        self._generation: Config = self.checkpoint.read("generation_config.json", required=False)
        self.default_params = default_sampling_params(self._generation)

    @abstractmethod
    def prompt_processor(self) -> PromptProcessor:
        """For the longest context that the options allow. An engine's may turn out shorter."""

    @abstractmethod
    def engine(self, executor: Executor, loaded: Sequence[LoadedModel]) -> ThreadedEngine:
        """`loaded` has an entry for each rank."""

    def plan_here(self) -> MemoryPlan:
        """For this machine, with no weights at hand. Raises if the model cannot fit it."""
        estimator, hardware = self.estimator, Hardware.at_best(self.options)
        return require_fit(estimator, self.options, hardware, largest_rank(estimator, self.options))

    def _shared_plan(self, loaded: Sequence[LoadedModel]) -> MemoryPlan:
        plan, limit = smallest_plan([rank.plan for rank in loaded]), self.estimator.max_positions
        if not self.options.max_model_len and plan.max_model_len < limit:
            logger.warning(
                "max_model_len is %d, the longest that fits in %s of KV cache; the model allows "
                "%d. `foveate plan` shows where the memory goes.",
                plan.max_model_len,
                readable(plan.kv_cache_bytes),
                limit,
            )
        wanted = self.estimator.is_paged and self.options.wants_graphs
        if loaded[0].device_type == "cuda" and wanted and not plan.graph_bytes:
            logger.warning("Memory is too short for CUDA graphs, so decoding is slower.")
        return plan

    def _settings(self, max_model_len: int, vocab_size: int) -> ProcessorSettings:
        options = self.options
        return ProcessorSettings(
            max_model_len=max_model_len,
            vocab_size=vocab_size,
            detail=options.detail,
            mm_processor_kwargs=options.mm_processor_kwargs or {},
            max_images=(options.limit_mm_per_prompt or {}).get("image"),
            image_limits=options.image_limits,
            chat_template=given_template(options.chat_template),
        )

    def _assemble(
        self, processor: PromptProcessor, batcher: Batching, device_type: str
    ) -> ThreadedEngine:
        options, threads = self.options, max(2, min(usable_cores(), 16))
        intake = InputThreads(
            threads, options.max_num_seqs + threads, _LOOK_AHEAD_BYTES[device_type]
        )
        return ThreadedEngine(
            processor, batcher, intake, self.default_params, options.seed, options.max_logprobs
        )


class NativeEngineBuilder(EngineBuilder):
    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        checkpoint = self.checkpoint
        config = read_model_config(checkpoint)
        self._decoder, self.config_summary = config.decoder, repr(config)
        check_context(options, self._decoder.max_positions)
        self.estimator = NativeMemoryEstimator(checkpoint, config)
        largest_rank(self.estimator, options)
        self._family = load_family_processor(checkpoint, config)
        # Publishers disagree with themselves on where an answer ends, so several sources count.
        stated = self._generation.ids("eos_token_id") | checkpoint.config.ids("eos_token_id")
        self._eos_ids = self._family.eos_ids | (stated or self._decoder.eos_ids)
        checkpoint.check_overrides()
        self.prompt_processor()

    def prompt_processor(self) -> PromptProcessor:
        return self.processor(self.options.max_model_len or self._decoder.max_positions)

    def processor(self, max_model_len: int) -> Processor:
        return Processor(self._family, self._settings(max_model_len, self._decoder.vocab_size))

    def engine(self, executor: Executor, loaded: Sequence[LoadedModel]) -> ThreadedEngine:
        options, decoder, device_type = self.options, self._decoder, loaded[0].device_type
        plan = self._shared_plan(loaded)
        config = SchedulerConfig(
            blocks=plan.blocks,
            block_size=options.kv_block_size,
            max_seqs=options.max_num_seqs,
            max_tokens=plan.step.tokens,
            max_tiles=options.max_num_batched_tiles or plan.step.tiles * len(loaded),
            prefix_caching=options.enable_prefix_caching is not False,
            tile_cache_bytes=plan.tile_cache_bytes,
            rope_switch=decoder.rope.switch,
            bytes_per_row=decoder.hidden * loaded[0].dtype.itemsize,
        )
        texts = TokenTexts(self._family.tokenizer)
        kind = OverlappingBatcher if device_type == "cuda" else Batcher
        batcher = kind(Scheduler(config), executor, texts, self._eos_ids, plan.max_model_len)
        return self._assemble(self.processor(plan.max_model_len), batcher, device_type)
