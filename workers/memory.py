"""How large the KV cache is, and so how long a context can be."""

import logging
from dataclasses import dataclass

import torch

from foveate.models.decoder import DecoderConfig
from foveate.models.errors import ModelError
from foveate.models.parallel import Ranks
from foveate.workers.machine import available_memory
from foveate.workers.options import GIB, EngineOptions

logger = logging.getLogger(__name__)

_GPU_MEMORY_UTILIZATION = 0.92
_GPU_STEP_RESERVE = 0.1  # of the share, for a step's activations


@dataclass(frozen=True, slots=True)
class CachePlan:
    blocks: int
    max_model_len: int


def check_context(options: EngineOptions, decoder: DecoderConfig) -> None:
    """Needs no weights, so it comes before they are fetched."""
    if (options.max_model_len or 0) > decoder.max_positions:
        raise ModelError(
            f"max_model_len={options.max_model_len} is longer than this model's context of "
            f"{decoder.max_positions} tokens: lower it, or leave it out."
        )


def plan_cache(
    options: EngineOptions, decoder: DecoderConfig, device: torch.device, dtype: torch.dtype
) -> CachePlan:
    """Call with the weights loaded: the cache takes from what they left."""
    token_bytes = decoder.layers * decoder.attention.cached_per_token(Ranks()) * dtype.itemsize
    block_bytes = token_bytes * options.block_size
    wanted = options.max_model_len or decoder.max_positions
    context_bytes = -(-wanted // options.block_size) * block_bytes
    budget = options.kv_cache_memory_bytes or _default_budget(options, device, context_bytes)
    blocks = budget // block_bytes
    fitting = blocks * options.block_size
    if fitting < (options.max_model_len or 2):
        raise ModelError(
            f"A context of {wanted} tokens needs {context_bytes:,} bytes of KV cache, but there "
            f"are {budget:,}, which hold {fitting}. Lower max_model_len, or give the cache more "
            "with kv_cache_memory_bytes."
        )
    if fitting < wanted:
        logger.warning(
            "max_model_len is %d, the longest that fits in %.2f GiB of KV cache; the model "
            "allows %d.",
            fitting,
            budget / GIB,
            wanted,
        )
    return CachePlan(blocks, min(wanted, fitting))


def _default_budget(options: EngineOptions, device: torch.device, context_bytes: int) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        share = (options.gpu_memory_utilization or _GPU_MEMORY_UTILIZATION) * total
        left = min(free, share - torch.cuda.memory_reserved(device))
        return max(0, int(left - _GPU_STEP_RESERVE * share - options.mm_processor_cache_gb * GIB))
    # Old prefixes fill whatever they are given, and a CPU's memory is shared with other programs.
    return min(max(context_bytes, GIB), available_memory() // 2)
