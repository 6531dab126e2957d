"""Builds an engine around an executor. Making a builder checks the options, with no weights."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from foveate.models.families.loader import read_model_config
from foveate.models.files import ModelFiles
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import given_template
from foveate.processors.families.registry import load_family_processor
from foveate.processors.processor import Processor, ProcessorSettings, PromptProcessor
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.config.sampling_params import default_sampling_params
from foveate.workers.engine.core import EngineCore
from foveate.workers.engine.detokenizer import TokenDecoder
from foveate.workers.engine.input_processor import InputProcessor
from foveate.workers.engine.input_threads import InputThreads
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.executor import Executor
from foveate.workers.memory.advice import readable, require_fit
from foveate.workers.memory.estimate import MemoryEstimator, NativeMemoryEstimator, largest_rank
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.machine import usable_cores
from foveate.workers.memory.plan import MemoryPlan, check_context, smallest_plan
from foveate.workers.sampling.grammar import GrammarCompiler
from foveate.workers.scheduler.scheduler import Scheduler, SchedulerConfig

logger = logging.getLogger(__name__)

_LOOK_AHEAD_BYTES = {"cpu": GIB // 16, "cuda": GIB}


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """What each rank reports to the engine once it has loaded the model."""

    device_type: str
    dtype: torch.dtype
    kernels: str
    plan: MemoryPlan
    config: str = ""  # as that rank read it


def open_checkpoint(options: EngineOptions, files: ModelFiles) -> Checkpoint:
    if files.modules is not None:
        remote_code.use_modules_cache(files.modules)
    return Checkpoint(files.folder, options.hf_overrides, files.classes if files.native else None)


class EngineBuilder(ABC):
    config_summary = ""  # every rank's `LoadedModel.config` must equal it
    estimator: MemoryEstimator

    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        self.options = options
        self.checkpoint = open_checkpoint(options, files)
        self._generation_config = self.checkpoint.read("generation_config.json", required=False)
        self.default_params = default_sampling_params(self._generation_config)

    @abstractmethod
    def prompt_processor(self) -> PromptProcessor:
        """Assumes the longest context that the options allow. The engine's may be shorter."""

    @abstractmethod
    def build(self, executor: Executor, loaded: Sequence[LoadedModel]) -> LLMEngine:
        """`loaded` has an entry for each rank."""

    def plan_here(self) -> MemoryPlan:
        """Plans memory for this machine without weights. Raises if the model cannot fit."""
        tp_group = largest_rank(self.estimator, self.options)
        return require_fit(self.estimator, self.options, Hardware.at_best(self.options), tp_group)

    def _shared_plan(self, loaded: Sequence[LoadedModel]) -> MemoryPlan:
        plan = smallest_plan([rank.plan for rank in loaded])
        limit = self.estimator.max_positions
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

    def _make_engine(
        self, processor: PromptProcessor, core: EngineCore, device_type: str
    ) -> LLMEngine:
        options = self.options
        grammars = GrammarCompiler(processor.load_tokenizer, core.eos_ids)
        inputs = InputProcessor(processor, core.decoder, grammars, options.max_logprobs)
        count = max(2, min(usable_cores(), 16))
        threads = InputThreads(count, options.max_num_seqs + count, _LOOK_AHEAD_BYTES[device_type])
        return LLMEngine(core, inputs, threads, self.default_params, options.seed)


class NativeEngineBuilder(EngineBuilder):
    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        checkpoint = self.checkpoint
        config = read_model_config(checkpoint)
        self._decoder = config.decoder
        self.config_summary = repr(config)
        check_context(options, self._decoder.max_positions)
        self.estimator = NativeMemoryEstimator(checkpoint, config)
        largest_rank(self.estimator, options)  # raises if the model cannot be split so
        self._family = load_family_processor(checkpoint, config)
        # A checkpoint's files often name different stop tokens, so all of them count.
        stated = self._generation_config.ids("eos_token_id") | checkpoint.config.ids("eos_token_id")
        self._eos_ids = self._family.eos_ids | (stated or self._decoder.eos_ids)
        checkpoint.check_overrides()
        self.prompt_processor()  # checks the processor options

    def prompt_processor(self) -> PromptProcessor:
        return self.processor(self.options.max_model_len or self._decoder.max_positions)

    def processor(self, max_model_len: int) -> Processor:
        return Processor(self._family, self._settings(max_model_len, self._decoder.vocab_size))

    def build(self, executor: Executor, loaded: Sequence[LoadedModel]) -> LLMEngine:
        options = self.options
        plan = self._shared_plan(loaded)
        config = SchedulerConfig(
            blocks=plan.blocks,
            block_size=options.kv_block_size,
            max_seqs=options.max_num_seqs,
            max_tokens=plan.step.tokens,
            max_tiles=options.max_num_batched_tiles or plan.step.tiles * len(loaded),
            prefix_caching=options.enable_prefix_caching is not False,
            tile_cache_bytes=plan.tile_cache_bytes,
            rope_switch=self._decoder.rope.switch,
            bytes_per_row=self._decoder.hidden * loaded[0].dtype.itemsize,
        )
        core = EngineCore(
            Scheduler(config),
            executor,
            TokenDecoder(self._family.tokenizer),
            self._eos_ids,
            plan.max_model_len,
            async_scheduling=loaded[0].device_type == "cuda",
        )
        return self._make_engine(self.processor(plan.max_model_len), core, loaded[0].device_type)
