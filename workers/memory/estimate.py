"""What a native model asks of one rank's memory, worked out from its config."""

from typing import NamedTuple, Protocol

from foveate.models.errors import ModelError
from foveate.models.families.base import ModelConfig
from foveate.models.footprint import Footprint, estimate_footprint, stored_dtype
from foveate.models.layers.latent_attention import LatentAttentionConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.hardware import Hardware

_FLOAT32 = 4
_LOGIT_COPIES = 3  # in float32: as computed, as logprobs, and adjusted for sampling
_SORTED_ROWS, _SORT_BYTES = 32, 48  # top_p sorts so many rows at once, at this cost for each logit
_ATTENTION_SCRATCH_BYTES = GIB // 32  # on a GPU, for the parts of a long context
_GRAPH_BYTES = GIB // 4  # the driver's records, block tables and cuBLAS's second work space
_LARGEST_GRAPH = 256


class StepSize(NamedTuple):
    tokens: int
    tiles: int  # that one rank encodes


class MemoryEstimate(NamedTuple):
    footprint: Footprint
    kv_bytes_per_token: int
    # transformers computes a prompt in one piece, so there a step grows with the context.
    prefill_bytes_per_token: int = 0


class MemoryEstimator(Protocol):
    """A back end's account of a model's memory."""

    max_positions: int
    heads: int
    is_paged: bool

    def largest_rank(self, size: int) -> TPGroup | None:
        """The one of `size` that holds the most. None if the model cannot be split so."""

    def estimate(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
    ) -> MemoryEstimate: ...

    def step_bytes(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup, step: StepSize
    ) -> int: ...

    def graph_bytes(self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup) -> int: ...


def largest_rank(estimator: MemoryEstimator, options: EngineOptions) -> TPGroup:
    if (tp_group := estimator.largest_rank(options.tensor_parallel_size)) is None:
        raise ModelError(
            f"tensor_parallel_size={options.tensor_parallel_size} would leave a rank with none of "
            f"this model's {estimator.heads} attention heads: lower it."
        )
    return tp_group


class NativeMemoryEstimator:
    is_paged = True

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        self._config, self._decoder = config, config.decoder
        self._stored = stored_dtype(checkpoint)
        self._footprints: dict[object, Footprint] = {}
        self.max_positions = config.decoder.max_positions
        self.heads = config.decoder.attention.heads

    def largest_rank(self, size: int) -> TPGroup | None:
        tp_group = [
            TPGroup(rank, size) for rank in reversed(range(size))
        ]  # the last has any remainder
        return max(tp_group, key=self._heads) if all(map(self._heads, tp_group)) else None

    def estimate(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
    ) -> MemoryEstimate:
        dtype, decoder = hardware.dtype(options), self._decoder
        kept = self._stored if hardware.is_tuned_cpu(options) else dtype
        key = (tp_group.rank, tp_group.size, dtype, kept, options.quantization)
        if key not in self._footprints:
            self._footprints[key] = estimate_footprint(
                self._config,
                TPGroup(tp_group.rank, tp_group.size),
                stored=self._stored,
                arithmetic=dtype,
                kept=kept,
                quantization=options.quantization,
            )
        cached = decoder.layers * decoder.attention.cached_per_token(tp_group)
        return MemoryEstimate(self._footprints[key], cached * dtype.itemsize)

    def step_bytes(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup, step: StepSize
    ) -> int:
        """The tower, the layers and the sampler run in turn, so the largest of them counts.

        The CPU's tuned kernels keep the tower's memory, to replay their calls in it.
        """
        size, fused = hardware.dtype(options).itemsize, hardware.is_tuned_cpu(options)
        draws = min(options.max_num_seqs, step.tokens)
        logit = draws * _LOGIT_COPIES * _FLOAT32 + min(draws, _SORTED_ROWS) * _SORT_BYTES
        stream = step.tokens * self._decoder.hidden * size
        scratch = _ATTENTION_SCRATCH_BYTES if hardware.is_gpu else 0
        tower = step.tiles * self._tile_bytes(size, fused)
        rest = max(
            step.tokens * self._token_bytes(size, fused, tp_group) + scratch,
            2 * stream + logit * self._decoder.vocab_size,
        )
        # One more stream for the tiles' rows, which wait to be placed.
        return stream + (tower + rest if fused else max(tower, rest))

    def graph_bytes(self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup) -> int:
        """Graphs share one pool, which holds the largest one's activations for good."""
        if not (hardware.is_gpu and options.wants_graphs):
            return 0
        row = self._token_bytes(hardware.dtype(options).itemsize, False, tp_group)
        return _GRAPH_BYTES + min(options.max_num_seqs, _LARGEST_GRAPH) * row

    def _heads(self, tp_group: TPGroup) -> int:
        own = self._decoder.attention.local_heads(tp_group)
        return int(own.stop - own.start)

    def _tile_bytes(self, size: int, fused: bool) -> int:
        tower = self._config.tower
        # Five streams and the queries, keys and values are alive while a block's MLP runs.
        patch = 8 * tower.width + (1 if fused else 3) * tower.mlp_width
        pixels = 2 * 3 * tower.tile_size**2 * _FLOAT32
        return (tower.side**2 + 1) * patch * size + pixels

    def _token_bytes(self, size: int, fused: bool, tp_group: TPGroup) -> int:
        """At the widest point of a layer."""
        decoder, attention, heads = self._decoder, self._decoder.attention, self._heads(tp_group)
        copies = 1 if fused else 4  # gate, up, the activation and their product
        cached = attention.cached_per_token(tp_group)
        if isinstance(attention, LatentAttentionConfig):
            # A query in the latent's space, with its rotary part, attended, and sorted by head.
            widths = [heads * (4 * cached + 2 * attention.plain_size) + 2 * cached]
        else:
            widths = [3 * heads * attention.rotary_size + 2 * cached]
        widths.append(copies * decoder.mlp_width // tp_group.size)
        if experts := decoder.experts:
            # Each of a token's experts has its input, its output, and that weighted in float32.
            ends = (3 + _FLOAT32 // size) * decoder.hidden
            widths.append(experts.active * (copies * experts.width // tp_group.size + ends))
        return (5 * decoder.hidden + max(widths)) * size
