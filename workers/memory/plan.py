"""The memory plan: divides a rank's memory, and finds the longest context that fits."""

import bisect
from dataclasses import dataclass, replace

from foveate.models.errors import ModelError
from foveate.models.parallel import TPGroup
from foveate.processors.media import pixel_budget
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.estimate import MemoryEstimator, StepSize
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.step_size import choose_graph_step, choose_step, with_largest_item

# To leave room for the KV cache, each default takes at most this share of what the weights leave.
_LARGE_ITEM_SHARE = 1 / 2  # for a step with the largest image, in a model that takes images whole
_TILE_CACHE_SHARE = 1 / 16
_GRAPH_SHARE = 1 / 3
_PREFILL_GRAPH_SHARE = 1 / 8
_CONTEXT_BEFORE_GRAPHS = 32768  # prefill graphs never shorten the default context below this
_HEADROOM_BYTES = GIB // 4  # left free on a GPU, for kernels that load later and fragmentation
_TILE_CACHE_BYTES = GIB // 4
_IMAGE_SHARE = 1 / 4  # of what the KV cache could have
_MIN_IMAGE_BYTES = GIB // 4  # the runtime's share covers this much
_MIN_CPU_CACHE_BYTES = GIB
_WINDOW_EDGE_BLOCKS = 3  # partly used blocks at both ends of a window, and one not yet freed
_MIN_CONTEXT = 2  # one prompt token and one generated token


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    """All sizes are for one rank."""

    fits: bool
    max_model_len: int  # if the plan does not fit, the longest that would, which may be 0
    max_supported_len: int  # the largest max_model_len that the user could give
    blocks: int
    step: StepSize
    graph_step: StepSize  # the largest that prefill and tower graphs take, which may be 0
    max_item_rows: int | None  # None if no encoder item that the context holds is too large
    kv_bytes_per_token: int

    budget_bytes: int
    runtime_bytes: int
    weight_bytes: int
    loading_bytes: int
    activation_bytes: int
    tile_cache_bytes: int
    image_bytes: int  # for decoding; 0 on a GPU, where that is host memory
    image_limit_bytes: int  # for one image
    graph_bytes: int  # 0 means that none are captured
    state_bytes: int  # recurrent states, without those that grow with the KV cache
    kv_cache_bytes: int  # if the plan does not fit, the requested size

    @property
    def parts(self) -> dict[str, int]:
        return {
            "weights": self.weight_bytes,
            "activations": self.activation_bytes,
            "tile cache": self.tile_cache_bytes,
            "images": self.image_bytes,
            "CUDA graphs": self.graph_bytes,
            "recurrent states": self.state_bytes,
            "KV cache": self.kv_cache_bytes,
            "runtime": self.runtime_bytes,
        }

    @property
    def total_bytes(self) -> int:
        """The peak: with full caches and the largest step, or else while loading."""
        loading = self.runtime_bytes + self.weight_bytes + self.loading_bytes
        return max(sum(self.parts.values()), loading)

    def tiles_per_step(self, options: EngineOptions) -> int:
        """The most tiles that all ranks together encode in a step."""
        return options.max_num_batched_tiles or self.step.tiles * options.tensor_parallel_size


def check_context(options: EngineOptions, max_positions: int) -> None:
    if (options.max_model_len or 0) > max_positions:
        raise ModelError(
            f"max_model_len={options.max_model_len} is longer than this model's context of "
            f"{max_positions} tokens: lower it, or leave it out."
        )


def plan_memory(
    estimator: MemoryEstimator, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
) -> MemoryPlan:
    """Reads no weights. A plan that does not fit has `fits=False`, and still has its sizes."""
    estimate = estimator.estimate(options, hardware, tp_group)
    budget = hardware.budget(options)
    runtime = hardware.runtime_bytes(options)
    spare = max(0, budget - runtime - estimate.footprint.weights - estimate.state_bytes)
    loading = 0 if hardware.is_gpu else estimate.footprint.loading  # it uses host memory
    step = choose_step(estimator, options, hardware, tp_group, spare)
    tile_cache = _tile_cache_bytes(options, spare) if estimator.is_paged else 0
    graphs = estimator.graph_bytes(options, hardware, tp_group)
    if options.enforce_eager is None and graphs > _GRAPH_SHARE * spare:
        graphs = 0

    block_size = options.kv_block_size
    block_bytes = block_size * (estimate.kv_bytes_per_token + estimate.prefill_bytes_per_token) or 1
    graphs += block_bytes if graphs else 0  # the block to which their padding rows write
    image_limit = options.image_limits.memory_bytes
    wanted_images = pixel_budget.total_bytes(image_limit)
    images = wanted_images if options.image_memory_bytes and not hardware.is_gpu else 0
    context = options.max_model_len or estimator.max_positions
    held_tokens = _held_tokens(estimator, step, context, block_size)
    context_bytes = -(-held_tokens // block_size) * block_bytes  # in whole blocks
    given_bytes = options.kv_cache_memory_bytes or 0
    required = given_bytes or (context_bytes if options.max_model_len else block_bytes)
    unassigned = spare - tile_cache - graphs - images
    item_bytes = min(_LARGE_ITEM_SHARE * spare, unassigned - required)
    step = with_largest_item(estimator, options, hardware, tp_group, step, item_bytes)
    activations = estimator.step_bytes(options, hardware, tp_group, step)
    room = max(0, unassigned - activations) if loading <= spare else 0
    longest = _longest(estimator, step, min(room, given_bytes or room) // block_bytes, block_size)
    fits = longest >= (options.max_model_len or _MIN_CONTEXT) and given_bytes <= room
    graph_step = StepSize(0, 0)
    if fits and graphs:  # these also give way to any size that the user asked for
        useful = min(context_bytes, -(-_CONTEXT_BEFORE_GRAPHS // block_size) * block_bytes)
        kept = given_bytes or max(required, useful)
        most_bytes = min(_PREFILL_GRAPH_SHARE * spare, room - kept)
        graph_step, size = choose_graph_step(
            estimator, options, hardware, tp_group, step, most_bytes
        )
        graphs += size
        room -= size
    sizes_images = fits and not hardware.is_gpu and not options.image_memory_bytes
    # The default gives way to any size that the user asked for.
    if sizes_images and _IMAGE_SHARE * room > _MIN_IMAGE_BYTES:
        images = min(wanted_images, int(_IMAGE_SHARE * room), room - required)
        room -= images
    if given_bytes:
        cache = given_bytes
    elif not fits:
        cache = context_bytes if options.max_model_len else 0
    elif not estimator.is_paged:
        cache = min(room, context_bytes)
    elif hardware.is_gpu:
        cache = room
    else:
        # Host pages are committed only when written, but the prefix cache fills any size in time.
        cache = min(room, max(context_bytes, _MIN_CPU_CACHE_BYTES))
        if hardware.shares_host:
            cache = min(
                cache, max(room // 2, context_bytes if options.max_model_len else block_bytes)
            )
    if sizes_images:
        unused = (room - cache) // (2 if hardware.shares_host else 1)
        images = min(wanted_images, images + unused)
        image_limit = max(image_limit * images // wanted_images, _MIN_IMAGE_BYTES)
    blocks = cache // block_bytes
    length = min(context, _longest(estimator, step, blocks, block_size)) if fits else longest
    takes_whole_images = estimator.max_item_rows > estimator.rows_per_tile
    item_rows = step.item_tiles * estimator.rows_per_tile
    return MemoryPlan(
        fits=fits,
        max_model_len=length,
        max_supported_len=longest,
        blocks=blocks,
        step=step,
        graph_step=graph_step,
        max_item_rows=item_rows if takes_whole_images and item_rows < length else None,
        kv_bytes_per_token=estimate.kv_bytes_per_token,
        budget_bytes=budget,
        runtime_bytes=runtime,
        weight_bytes=estimate.footprint.weights,
        loading_bytes=loading,
        activation_bytes=activations + blocks * block_size * estimate.prefill_bytes_per_token,
        tile_cache_bytes=tile_cache,
        image_bytes=images,
        image_limit_bytes=image_limit,
        graph_bytes=graphs,
        state_bytes=estimate.state_bytes,
        kv_cache_bytes=blocks * block_size * estimate.kv_bytes_per_token,
    )


def fit_to_measurement(
    estimator: MemoryEstimator, options: EngineOptions, plan: MemoryPlan, step_bytes: int, free: int
) -> MemoryPlan:
    """Shrinks a GPU's KV cache, given the largest step's peak and what the loaded model left."""
    block_size = options.kv_block_size
    block_bytes = block_size * plan.kv_bytes_per_token
    activations = max(plan.activation_bytes, step_bytes)
    room = free - activations - plan.tile_cache_bytes - plan.graph_bytes - plan.state_bytes
    held_tokens = _held_tokens(estimator, plan.step, options.max_model_len or 0, block_size)
    required = -(-max(held_tokens, _MIN_CONTEXT) // block_size)
    if options.kv_cache_memory_bytes:
        required = plan.blocks
    if required * block_bytes > room:
        raise ModelError(
            f"The KV cache needs {required * block_bytes / GIB:.2f} GiB, but the loaded model and "
            f"its largest step leave {max(room, 0) / GIB:.2f} GiB of the GPU. Lower max_model_len, "
            "kv_cache_memory_bytes or max_num_batched_tokens, or free some of the GPU's memory."
        )
    in_budget = plan.kv_cache_bytes + plan.activation_bytes - activations
    blocks = max(required, min(in_budget, room - _HEADROOM_BYTES) // block_bytes)
    return replace(
        plan,
        blocks=blocks,
        max_model_len=min(plan.max_model_len, _longest(estimator, plan.step, blocks, block_size)),
        activation_bytes=activations,
        kv_cache_bytes=blocks * block_bytes,
    )


def smallest_plan(plans: list[MemoryPlan]) -> MemoryPlan:
    """Returns a plan that fits every rank, because one scheduler serves them all."""
    return replace(
        min(plans, key=lambda plan: plan.blocks),
        max_model_len=min(plan.max_model_len for plan in plans),  # a window ties it to the step
        step=StepSize(*map(min, zip(*(plan.step for plan in plans), strict=True))),
        max_item_rows=min(filter(None, (plan.max_item_rows for plan in plans)), default=None),
        tile_cache_bytes=min(plan.tile_cache_bytes for plan in plans),
        image_limit_bytes=min(plan.image_limit_bytes for plan in plans),
    )


def _held_tokens(estimator: MemoryEstimator, step: StepSize, context: int, block_size: int) -> int:
    """The KV cache that one sequence needs, averaged over the groups. A window frees blocks."""
    chunk = max(step.tokens, estimator.max_item_rows)  # a bidirectional span is never cut
    extra = chunk + _WINDOW_EDGE_BLOCKS * block_size
    held = [min(context, window + extra) if window else context for window in estimator.windows]
    blocks = sum(-(-tokens // block_size) for tokens in held)
    return -(-blocks // len(held)) * block_size


def _longest(estimator: MemoryEstimator, step: StepSize, blocks: int, block_size: int) -> int:
    """The longest context that these blocks serve."""
    return bisect.bisect_right(
        range(1, estimator.max_positions + 1),
        blocks * block_size,
        key=lambda context: _held_tokens(estimator, step, context, block_size),
    )


def _tile_cache_bytes(options: EngineOptions, spare: int) -> int:
    if options.mm_processor_cache_gb is not None:
        return int(options.mm_processor_cache_gb * GIB)
    return min(_TILE_CACHE_BYTES, int(_TILE_CACHE_SHARE * spare))
