"""How large the KV cache is, and so how long a context can be."""

import logging
from dataclasses import dataclass

import torch

from foveate.models.decoder import DecoderConfig
from foveate.models.errors import ModelError
from foveate.models.kernels.twins import Kernels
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


def check_context(options: EngineOptions, max_positions: int) -> None:
    """Needs no weights, so it comes before they are fetched."""
    if (options.max_model_len or 0) > max_positions:
        raise ModelError(
            f"max_model_len={options.max_model_len} is longer than this model's context of "
            f"{max_positions} tokens: lower it, or leave it out."
        )


@dataclass(frozen=True, slots=True)
class CacheRoom:
    """What one rank can give its KV cache."""

    budget: int
    block_bytes: int

    @property
    def blocks(self) -> int:
        return self.budget // self.block_bytes


def measure_room(
    options: EngineOptions, decoder: DecoderConfig, kernels: Kernels, ranks: Ranks, neighbours: int
) -> CacheRoom:
    """Call with the weights loaded. `neighbours` ranks, this one included, share the machine."""
    numbers = decoder.layers * decoder.attention.cached_per_token(ranks) * options.tokens_a_block
    block_bytes = numbers * kernels.dtype.itemsize
    if options.kv_cache_memory_bytes:
        return CacheRoom(options.kv_cache_memory_bytes, block_bytes)
    if kernels.device.type == "cuda":
        return CacheRoom(_gpu_budget(options, kernels.device), block_bytes)
    # Old prefixes fill whatever they are given, and a CPU's memory is shared with other programs.
    wanted = max(_context_blocks(options, decoder) * block_bytes, GIB)
    return CacheRoom(min(wanted, available_memory() // (2 * neighbours)), block_bytes)


def plan_cache(options: EngineOptions, decoder: DecoderConfig, room: CacheRoom) -> CachePlan:
    wanted, budget = options.max_model_len or decoder.max_positions, room.budget
    context_bytes = _context_blocks(options, decoder) * room.block_bytes
    fitting = room.blocks * options.tokens_a_block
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
    return CachePlan(room.blocks, min(wanted, fitting))


def _context_blocks(options: EngineOptions, decoder: DecoderConfig) -> int:
    return -(-(options.max_model_len or decoder.max_positions) // options.tokens_a_block)


def _gpu_budget(options: EngineOptions, device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    # From the whole device, not from what is free, so it is the same whichever model starts first.
    utilization = options.gpu_memory_utilization or _GPU_MEMORY_UTILIZATION
    share = (options.gpu_share or 1) * utilization * total
    left = min(free, share - torch.cuda.memory_reserved(device))
    return max(0, int(left - _GPU_STEP_RESERVE * share - options.tile_cache_bytes))
