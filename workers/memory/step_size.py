"""Chooses the size of a step, of its largest image and of its graphs, to fit a share of memory."""

from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.estimate import MemoryEstimator, StepSize
from foveate.workers.memory.hardware import Hardware

# On a CPU a tile takes about a second, during which no running request decodes.
_STEP = {"cpu": StepSize(1024, 1), "cuda": StepSize(8192, 32)}
_EFFICIENT_STEP_TOKENS = 1024
_MIN_STEP_TOKENS = 64
# To leave room for the KV cache, a default step takes at most this share of what the weights leave.
_STEP_SHARE = 1 / 8
_EFFICIENT_STEP_SHARE = 1 / 3  # for a step of at most _EFFICIENT_STEP_TOKENS


def choose_step(
    estimator: MemoryEstimator,
    options: EngineOptions,
    hardware: Hardware,
    tp_group: TPGroup,
    spare: int,
) -> StepSize:
    """Halves the default step until it fits its share of memory. Given sizes are kept."""
    default = _STEP[hardware.device_type]
    given_tiles = -(-(options.max_num_batched_tiles or 0) // tp_group.size)  # rounded up
    while True:
        step = StepSize(
            options.max_num_batched_tokens or default.tokens, given_tiles or default.tiles
        )
        share = _STEP_SHARE if default.tokens > _EFFICIENT_STEP_TOKENS else _EFFICIENT_STEP_SHARE
        fits = estimator.step_bytes(options, hardware, tp_group, step) <= share * spare
        if fits or default.tokens <= _MIN_STEP_TOKENS:
            return step
        default = StepSize(default.tokens // 2, max(default.tiles // 2, 1))


def choose_graph_step(
    estimator: MemoryEstimator,
    options: EngineOptions,
    hardware: Hardware,
    tp_group: TPGroup,
    step: StepSize,
    most_bytes: float,
) -> tuple[StepSize, int]:
    """The largest step whose graphs fit in `most_bytes`, and their size."""
    tokens = step.tokens
    tiles = max(step.tiles, step.item_tiles)
    while True:
        size = estimator.prefill_graph_bytes(options, hardware, tp_group, StepSize(tokens, tiles))
        if size <= most_bytes:
            return StepSize(tokens, tiles), size
        if tiles > step.tiles:
            tiles = step.tiles
        elif tokens > _MIN_STEP_TOKENS:
            tokens //= 2
            tiles = max(tiles // 2, 1)
        else:
            return StepSize(0, 0), 0


def with_largest_item(
    estimator: MemoryEstimator,
    options: EngineOptions,
    hardware: Hardware,
    tp_group: TPGroup,
    step: StepSize,
    most_bytes: float,
) -> StepSize:
    """An encoder item cannot be split, so its size is limited to what fits in `most_bytes`."""
    rows = min(estimator.max_item_rows, options.max_model_len or estimator.max_positions)
    for tiles in range(-(-rows // estimator.rows_per_tile), 1, -1):
        larger = step._replace(item_tiles=tiles)
        size = estimator.step_bytes(options, hardware, tp_group, larger)
        if tiles <= step.tiles or size <= most_bytes:
            return larger
    return step
