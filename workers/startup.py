"""From options to a running engine. Whatever can be checked without weights is checked first."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from foveate.models.checkpoint import Checkpoint
from foveate.models.errors import ModelError
from foveate.models.family import ModelConfig
from foveate.models.hub import resolve_model
from foveate.models.kernels import select_kernels
from foveate.models.parallel import Ranks
from foveate.models.registry import load_model, read_model_config
from foveate.models.weights import SafetensorsFiles
from foveate.processors.chat import given_template
from foveate.processors.family import FamilyProcessor
from foveate.processors.processor import Processor, ProcessorSettings
from foveate.processors.registry import load_family_processor
from foveate.workers.batcher import Batcher
from foveate.workers.detokenizer import TokenTexts
from foveate.workers.engine import NativeEngine
from foveate.workers.intake import Intake
from foveate.workers.machine import usable_cores
from foveate.workers.memory import CachePlan, check_context, plan_cache
from foveate.workers.options import GIB, EngineOptions
from foveate.workers.runner import ModelRunner
from foveate.workers.sampling_params import default_sampling_params
from foveate.workers.scheduler import Scheduler, SchedulerConfig
from foveate.workers.step import Executor

logger = logging.getLogger(__name__)

# By device. On a CPU a tile takes about a second, for which every running answer waits.
_TOKENS_A_STEP = {"cpu": 1024, "cuda": 8192}
_TILES_A_STEP = {"cpu": 1, "cuda": 32}
_LOOK_AHEAD_BYTES = {"cpu": GIB // 16, "cuda": GIB}


def fetch_model(options: EngineOptions) -> Path:
    def check(folder: Path) -> None:
        check_context(options, read_model_config(Checkpoint(folder, options.hf_overrides)).decoder)

    return resolve_model(
        options.model, options.revision, options.download_dir, options.hf_token, check
    )


class Blueprint:
    """Everything about an engine but its weights. Making one checks the options."""

    def __init__(self, options: EngineOptions, folder: Path) -> None:
        self.options = options
        self.checkpoint = Checkpoint(folder, options.hf_overrides)
        self.config: ModelConfig = read_model_config(self.checkpoint)
        self.family: FamilyProcessor[Any] = load_family_processor(self.checkpoint, self.config)
        generation = self.checkpoint.read("generation_config.json", required=False)
        self.default_params = default_sampling_params(generation)
        # Publishers disagree with themselves on where an answer ends, so several sources count.
        stated = generation.ids("eos_token_id") | self.checkpoint.config.ids("eos_token_id")
        self.eos_ids = self.family.eos_ids | (stated or self.config.decoder.eos_ids)
        self.checkpoint.check_overrides()
        self.processor(options.max_model_len or self.config.decoder.max_positions)

    def processor(self, max_model_len: int) -> Processor:
        options = self.options
        settings = ProcessorSettings(
            max_model_len=max_model_len,
            vocab_size=self.config.decoder.vocab_size,
            detail=options.detail,
            mm_processor_kwargs=options.mm_processor_kwargs or {},
            max_images=(options.limit_mm_per_prompt or {}).get("image"),
            image_limits=options.image_limits,
            chat_template=given_template(options.chat_template),
        )
        return Processor(self.family, settings)

    def engine(
        self, executor: Executor, plan: CachePlan, device_type: str, dtype: torch.dtype
    ) -> NativeEngine:
        options = self.options
        config = SchedulerConfig(
            blocks=plan.blocks,
            block_size=options.block_size,
            max_seqs=options.max_num_seqs,
            max_tokens=options.max_num_batched_tokens or _TOKENS_A_STEP[device_type],
            max_tiles=options.max_num_batched_tiles or _TILES_A_STEP[device_type],
            prefix_caching=options.enable_prefix_caching,
            tile_cache_bytes=int(options.mm_processor_cache_gb * GIB),
            rope_switch=self.config.decoder.rope.switch,
            bytes_per_row=self.config.decoder.hidden * dtype.itemsize,
        )
        texts = TokenTexts(self.family.tokenizer)
        batcher = Batcher(Scheduler(config), executor, texts, self.eos_ids, plan.max_model_len)
        threads = max(2, min(usable_cores(), 16))
        intake = Intake(threads, options.max_num_seqs + threads, _LOOK_AHEAD_BYTES[device_type])
        processor = self.processor(plan.max_model_len)
        return NativeEngine(
            processor, batcher, intake, self.default_params, options.seed, options.max_logprobs
        )


def start_engine(options: EngineOptions, folder: Path | None = None) -> NativeEngine:
    """An engine whose model runs in this process."""
    device = _device(options)
    dtype = _dtype(options.dtype, device)
    blueprint = Blueprint(options, folder or fetch_model(options))
    threads = options.num_threads or _default_threads()
    if options.num_threads:
        torch.set_num_threads(threads)
    kernels = select_kernels(device, dtype, threads)
    model = load_model(blueprint.config, SafetensorsFiles(blueprint.checkpoint), kernels, Ranks())
    plan = plan_cache(options, blueprint.config.decoder, device, dtype)
    runner = ModelRunner(model, kernels, plan.blocks, options.block_size)
    logger.info("%s runs on %s in %s, with %s kernels.", options.model, device, dtype, kernels.name)
    return blueprint.engine(runner, plan, device.type, dtype)


def _device(options: EngineOptions) -> torch.device:
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    device = torch.device(options.device.replace("auto", "cuda" if gpus else "cpu"))
    if device.type == "cuda":
        if (device.index or 0) >= gpus:
            raise ModelError(f"device is {device}, but torch sees {gpus} GPUs: use device='cpu'.")
        return torch.device("cuda", device.index or 0)
    if options.gpu_memory_utilization is not None:
        logger.warning("gpu_memory_utilization has no effect on a CPU: see kv_cache_memory_bytes.")
    return device


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def _default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else usable_cores()
