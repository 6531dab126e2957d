"""The memory plan: how one rank's memory is divided, and so how long a context can be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from foveate.models.errors import ModelError
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.estimate import MemoryEstimator, StepSize
from foveate.workers.memory.hardware import Hardware

# On a CPU a tile takes about a second, for which every running answer waits.
_STEP = {"cpu": StepSize(1024, 1), "cuda": StepSize(8192, 32)}
_EFFICIENT_TOKENS, _FEWEST_TOKENS = 1024, 64  # in a step
# Defaults give way to the KV cache: each may take this part of what the weights leave.
_STEP_PART, _EFFICIENT_STEP_PART, _TILE_CACHE_PART, _GRAPH_PART = 1 / 8, 1 / 3, 1 / 16, 1 / 3
_TILE_CACHE_BYTES = GIB // 4
_LEAST_CPU_CACHE_BYTES = GIB
_SHORTEST_CONTEXT = 2  # a token of prompt, and one of answer


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    """Bytes are one rank's."""

    fits: bool
    max_model_len: int  # where it does not fit, the longest that would, which may be 0
    longest_context: int  # that an explicit max_model_len could be
    blocks: int
    step: StepSize
    kv_bytes_per_token: int

    budget_bytes: int
    runtime_bytes: int
    weight_bytes: int
    loading_bytes: int
    activation_bytes: int
    tile_cache_bytes: int
    graph_bytes: int  # 0 means that none are captured
    kv_cache_bytes: int  # where it does not fit, what was asked for

    @property
    def parts(self) -> dict[str, int]:
        return {
            "weights": self.weight_bytes,
            "activations": self.activation_bytes,
            "tile cache": self.tile_cache_bytes,
            "CUDA graphs": self.graph_bytes,
            "KV cache": self.kv_cache_bytes,
            "runtime": self.runtime_bytes,
        }

    @property
    def total_bytes(self) -> int:
        """The peak: with full caches and the largest step, or else while loading."""
        loading = self.runtime_bytes + self.weight_bytes + self.loading_bytes
        return max(sum(self.parts.values()), loading)


def check_context(options: EngineOptions, max_positions: int) -> None:
    if (options.max_model_len or 0) > max_positions:
        raise ModelError(
            f"max_model_len={options.max_model_len} is longer than this model's context of "
            f"{max_positions} tokens: lower it, or leave it out."
        )


def plan_memory(
    estimator: MemoryEstimator, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
) -> MemoryPlan:
    """Needs no weights. A plan that does not fit says so, and still has its figures."""
    estimate = estimator.estimate(options, hardware, tp_group)
    budget, runtime = hardware.budget(options), hardware.runtime_bytes(options)
    spare = max(0, budget - runtime - estimate.footprint.weights)
    loading = 0 if hardware.is_gpu else estimate.footprint.loading  # which is the host's work
    step = _choose_step(estimator, options, hardware, tp_group, spare)
    activations = estimator.step_bytes(options, hardware, tp_group, step)
    tile_cache = _tile_cache_bytes(options, spare) if estimator.is_paged else 0
    graphs = estimator.graph_bytes(options, hardware, tp_group)
    if options.enforce_eager is None and graphs > _GRAPH_PART * spare:
        graphs = 0

    size, limit = options.kv_block_size, estimator.max_positions
    block = size * (estimate.kv_bytes_per_token + estimate.prefill_bytes_per_token) or 1
    graphs += block if graphs else 0  # which takes what their padding writes
    room = max(0, spare - activations - tile_cache - graphs) if loading <= spare else 0
    given, asked = options.kv_cache_memory_bytes, options.max_model_len
    longest = min(limit, min(room, given or room) // block * size)
    fits = longest >= (asked or _SHORTEST_CONTEXT) and (given or 0) <= room
    context = -(-(asked or limit) // size) * block
    if given:
        cache = given
    elif not fits:
        cache = context if asked else 0
    elif not estimator.is_paged:
        cache = min(room, context)
    elif hardware.is_gpu:
        cache = room
    else:
        # A CPU's pages are taken only when written, but old prefixes fill all that they are given.
        cache = min(room, max(context, _LEAST_CPU_CACHE_BYTES))
        if hardware.shares_host:
            cache = min(cache, max(room // 2, context if asked else block))
    blocks = cache // block
    return MemoryPlan(
        fits=fits,
        max_model_len=min(asked or limit, blocks * size) if fits else longest,
        longest_context=longest,
        blocks=blocks,
        step=step,
        kv_bytes_per_token=estimate.kv_bytes_per_token,
        budget_bytes=budget,
        runtime_bytes=runtime,
        weight_bytes=estimate.footprint.weights,
        loading_bytes=loading,
        activation_bytes=activations + blocks * size * estimate.prefill_bytes_per_token,
        tile_cache_bytes=tile_cache,
        graph_bytes=graphs,
        kv_cache_bytes=blocks * size * estimate.kv_bytes_per_token,
    )


def smallest_plan(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """What all ranks can follow, since one scheduler serves them."""
    return replace(
        min(plans, key=lambda plan: plan.blocks),
        step=min(plan.step for plan in plans),
        tile_cache_bytes=min(plan.tile_cache_bytes for plan in plans),
    )


def _choose_step(
    estimator: MemoryEstimator,
    options: EngineOptions,
    hardware: Hardware,
    tp_group: TPGroup,
    spare: int,
) -> StepSize:
    """Halves the default until it is in proportion. What the user gave stays."""
    tokens, tiles = _STEP[hardware.device_type]
    given_tiles = -(-(options.max_num_batched_tiles or 0) // tp_group.size)
    while True:
        step = StepSize(options.max_num_batched_tokens or tokens, given_tiles or tiles)
        part = _STEP_PART if tokens > _EFFICIENT_TOKENS else _EFFICIENT_STEP_PART
        is_modest = estimator.step_bytes(options, hardware, tp_group, step) <= part * spare
        if is_modest or tokens <= _FEWEST_TOKENS:
            return step
        tokens, tiles = tokens // 2, max(tiles // 2, 1)


def _tile_cache_bytes(options: EngineOptions, spare: int) -> int:
    if options.mm_processor_cache_gb is not None:
        return int(options.mm_processor_cache_gb * GIB)
    return min(_TILE_CACHE_BYTES, int(_TILE_CACHE_PART * spare))
