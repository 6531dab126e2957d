"""Builds an engine around an executor. Making a builder checks the options, with no weights."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from foveate.models.files import FileRequest, ModelFiles, resolve_files
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.quantization.registry import check_quantization
from foveate.models.lora import LoraTargets
from foveate.processors.chat.template import given_template
from foveate.processors.families.base import load_family_processor
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.processor import Processor, PromptProcessor
from foveate.processors.settings import ProcessorSettings
from foveate.processors.tokenizer import Tokenizer
from foveate.workers.config.generation_config import (
    GENERATION_FILE,
    default_sampling_params,
    read_generation_config,
)
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.drafts.policy import policy_for
from foveate.workers.engine.adapters import AdapterStore
from foveate.workers.engine.core import EngineCore
from foveate.workers.engine.detokenizer import TokenDecoder
from foveate.workers.engine.input_processor import InputProcessor
from foveate.workers.engine.input_threads import InputThreads
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.executor import Executor
from foveate.workers.memory.advice import format_bytes, require_fit
from foveate.workers.memory.estimate import MemoryEstimator, NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.machine import usable_cores
from foveate.workers.memory.plan import MemoryPlan, check_context, smallest_plan
from foveate.workers.sampling.generation_rules import GenerationRules
from foveate.workers.sampling.grammar import GrammarCompiler
from foveate.workers.scheduler.interface import SchedulerInterface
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
    lora_targets: LoraTargets | None = None


def open_checkpoint(options: EngineOptions, files: ModelFiles) -> Checkpoint:
    if files.modules is not None:
        remote_code.use_modules_cache(files.modules)
    return Checkpoint(files.folder, options.hf_overrides, files.classes if files.native else None)


class EngineBuilder(ABC):
    config_summary = ""  # every rank's `LoadedModel.config` must equal it
    _large_images = "With detail='auto', larger images are scaled down."
    # Each backend's constructor sets these.
    estimator: MemoryEstimator
    processor: PromptProcessor  # until `build`, for the longest context that the options allow
    _tokenizer: Tokenizer
    _eos_ids: frozenset[int]

    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        self.options = options
        self.files = files
        self.resolve: Callable[[FileRequest], ModelFiles] = resolve_files  # for adapters
        self.checkpoint = open_checkpoint(options, files)
        generation = read_generation_config(self.checkpoint)
        self.default_params = default_sampling_params(generation)
        is_encoder_decoder = bool(self.checkpoint.config.values.get("is_encoder_decoder"))
        rules = GenerationRules.read(generation, is_encoder_decoder)
        self._rules = None if rules == GenerationRules() else rules
        # From that file alone: each backend reads those of config.json with hf_overrides applied.
        stored = self.checkpoint.read(GENERATION_FILE, required=False)
        self._generation_eos_ids = stored.ids("eos_token_id")

    def plan_here(self) -> MemoryPlan:
        """Plans memory for this machine without weights. Raises if the model cannot fit."""
        tp_group = self.estimator.largest_rank(self.options.tensor_parallel_size)
        return require_fit(
            self.estimator, self.options, Hardware.assuming_idle(self.options), tp_group
        )

    def build(self, executor: Executor, loaded: list[LoadedModel]) -> LLMEngine:
        """`loaded` has an entry for each rank."""
        plan = self._shared_plan(loaded)
        adapters = None
        if targets := loaded[0].lora_targets:
            adapters = AdapterStore(self.options, self.files, targets, self._find_adapter)
        self.processor.settings = replace(
            self.processor.settings,
            max_model_len=plan.max_model_len,
            max_item_rows=plan.max_item_rows,
            image_limits=replace(self.options.image_limits, memory_bytes=plan.image_limit_bytes),
        )
        self.processor.pixel_budget = PixelBudget(plan.image_limit_bytes)
        core = EngineCore(
            self._make_scheduler(plan, loaded[0]),
            executor,
            TokenDecoder(self._tokenizer),
            self._eos_ids,
            plan.max_model_len,
            async_scheduling=self.estimator.is_paged and loaded[0].device_type == "cuda",
        )
        speculative = self.options.speculative if self.estimator.is_paged else None
        grammars = GrammarCompiler(
            self.processor.load_tokenizer, self._eos_ids, self._tokenizer.skipped_ids
        )
        inputs = InputProcessor(
            self.processor,
            core.token_decoder,
            grammars,
            self.options.max_logprobs,
            self._rules,
            speculative,
            adapters,
        )
        count = max(2, min(usable_cores(), 16))
        threads = InputThreads(
            count, self.options.max_num_seqs + count, _LOOK_AHEAD_BYTES[loaded[0].device_type]
        )
        return LLMEngine(core, inputs, threads, self.default_params, self.options.seed)

    @abstractmethod
    def _make_scheduler(self, plan: MemoryPlan, model: LoadedModel) -> SchedulerInterface: ...

    def _find_adapter(self, path: str) -> Path:
        return self.resolve(self.options.adapter_request(path)).folder

    def _shared_plan(self, loaded: list[LoadedModel]) -> MemoryPlan:
        plan = smallest_plan([rank.plan for rank in loaded])
        if not self.options.max_model_len and plan.max_model_len < self.estimator.max_positions:
            logger.warning(
                "max_model_len is %d, the longest that fits in %s of KV cache; the model allows "
                "%d. `foveate plan` shows where the memory goes.",
                plan.max_model_len,
                format_bytes(plan.kv_cache_bytes),
                self.estimator.max_positions,
            )
        if plan.max_item_rows and plan.max_item_rows < self.estimator.max_item_rows:
            logger.warning(
                "An image may take at most %d tokens, the most that there is memory to encode; "
                "the model allows %d. %s",
                plan.max_item_rows,
                self.estimator.max_item_rows,
                self._large_images,
            )
        wanted = self.estimator.is_paged and self.options.wants_graphs
        if loaded[0].device_type == "cuda" and wanted and not plan.graph_bytes:
            logger.warning("Memory is too short for CUDA graphs, so decoding is slower.")
        return plan

    def _settings(self, vocab_size: int) -> ProcessorSettings:
        options = self.options
        return ProcessorSettings(
            max_model_len=options.max_model_len or self.estimator.max_positions,
            vocab_size=vocab_size,
            detail=options.detail,
            mm_processor_kwargs=options.mm_processor_kwargs or {},
            max_images=(options.limit_mm_per_prompt or {}).get("image"),
            image_limits=options.image_limits,
            chat_template=given_template(options.chat_template),
        )


class PagedEngineBuilder(EngineBuilder):
    """For our decoder, behind our tower or transformers'."""

    estimator: NativeMemoryEstimator

    def _use_estimator(self, estimator: NativeMemoryEstimator) -> None:
        self.estimator = estimator
        self.config_summary = repr(estimator.config)
        check_quantization(self.options.quantization, estimator.config.quant_format)
        check_context(self.options, estimator.max_positions)
        estimator.largest_rank(self.options.tensor_parallel_size)  # raises for too many ranks

    def _make_scheduler(self, plan: MemoryPlan, model: LoadedModel) -> Scheduler:
        layout = self.estimator.config.decoder.cache_layout
        config = SchedulerConfig(
            blocks=plan.blocks,
            block_size=self.options.kv_block_size,
            max_seqs=self.options.max_num_seqs,
            max_tokens=plan.step.tokens,
            max_encoder_rows=plan.tiles_per_step(self.options) * self.estimator.rows_per_tile,
            prefix_caching=self.options.enable_prefix_caching is not False,
            tile_cache_bytes=plan.tile_cache_bytes,
            rope_switch=self.estimator.config.decoder.rope.switch,
            windows=layout.windows,
            state_slots=layout.state_slots(plan.blocks * self.options.kv_block_size),
            bytes_per_row=self.estimator.config.decoder.image_row_width * model.dtype.itemsize,
            max_loras=lora.slots if (lora := self.options.lora_config) else 0,
            draft_policy=policy_for(model.device_type, self.options.max_sampled_rows),
        )
        return Scheduler(config)


class NativeEngineBuilder(PagedEngineBuilder):
    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        checkpoint = self.checkpoint
        self._use_estimator(NativeMemoryEstimator(checkpoint))
        config = self.estimator.config
        family = load_family_processor(checkpoint, config)
        self._tokenizer = family.tokenizer
        # A checkpoint's files often name different stop tokens, so all of them count.
        stated = self._generation_eos_ids | checkpoint.config.ids("eos_token_id")
        self._eos_ids = family.eos_ids | (stated or config.decoder.eos_ids)
        self.processor = Processor(family, self._settings(config.decoder.vocab_size))
        checkpoint.check_keys()  # last, because the processor reads config keys too
