"""Estimates a rank's memory use from the model config."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from foveate.models.errors import ModelError
from foveate.models.families.base import ModelConfig
from foveate.models.families.loader import read_model_config
from foveate.models.footprint import Footprint, estimate_footprint, stored_dtype
from foveate.models.layers.attention import AttentionConfig, GroupedAttentionConfig
from foveate.models.layers.delta_net import DeltaNetConfig
from foveate.models.layers.latent_attention import LatentAttentionConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.quantization.registry import check_quantization, smaller_modes
from foveate.models.parallel import TPGroup, length
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.hardware import Hardware

_FLOAT32 = 4
# The sampler's peak, rounded up: a logit and its logprob, and a bool and an int64 to count ranks.
SAMPLER_BYTES_PER_LOGIT = 18
_ATTENTION_SCRATCH_BYTES = GIB // 32  # on a GPU, for partial attention over a long context
_GRAPH_BYTES = GIB // 4  # the driver's records, block tables and cuBLAS's second workspace
_PREFILL_GRAPH_BYTES = GIB // 8  # the driver's records of the prefill and tower graphs
_MAX_GRAPH_BATCH = 256


class StepSize(NamedTuple):
    tokens: int
    tiles: int  # that one rank encodes
    item_tiles: int = 1  # the largest encoder item, which may exceed `tiles`


class MemoryEstimate(NamedTuple):
    footprint: Footprint
    kv_bytes_per_token: int
    # transformers computes a prompt in one piece, so there a step grows with the context.
    prefill_bytes_per_token: int = 0
    state_bytes: int = 0  # the first recurrent states. `kv_bytes_per_token` includes the others.


class MemoryEstimator(ABC):
    """Estimates a model's memory use on one backend."""

    max_positions: int
    is_paged: bool
    rows_per_tile = 1
    max_item_rows = 1
    windows: tuple[int | None, ...] = (None,)  # of each KV cache group
    quantizations: tuple[str, ...] = ("int8",)  # those that save memory, from the most exact

    @abstractmethod
    def estimate(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
    ) -> MemoryEstimate: ...

    def largest_rank(self, size: int) -> TPGroup:
        """Returns the rank with the largest shard. Raises if `size` ranks are too many."""
        return TPGroup(0, size)

    def step_bytes(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup, step: StepSize
    ) -> int:
        return 0

    def graph_bytes(self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup) -> int:
        return 0

    def prefill_graph_bytes(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup, step: StepSize
    ) -> int:
        return 0


class NativeMemoryEstimator(MemoryEstimator):
    is_paged = True

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig | None = None) -> None:
        self.checkpoint = checkpoint
        self.config = config or read_model_config(checkpoint)
        self.quantizations = smaller_modes(self.config.quant_format)
        self.max_positions = self.config.decoder.max_positions
        self.rows_per_tile = self.config.rows_per_tile
        self.max_item_rows = self.config.max_item_rows
        self.cache_layout = self.config.decoder.cache_layout
        self.windows = self.cache_layout.windows
        self._stored = stored_dtype(checkpoint)
        self._footprint = functools.cache(functools.partial(estimate_footprint, self.config))

    def largest_rank(self, size: int) -> TPGroup:
        # Reversed, so that a tie goes to the last rank, which holds any remainder.
        ranks = [TPGroup(rank, size) for rank in reversed(range(size))]
        if not all(map(self._heads, ranks)):
            raise ModelError(
                f"tensor_parallel_size={size} would leave a rank with none of this model's "
                f"{self._heads(TPGroup())} attention heads: lower it."
            )
        return max(ranks, key=self._heads)

    def estimate(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
    ) -> MemoryEstimate:
        check_quantization(options.quantization, self.config.quant_format, hardware.is_gpu)
        dtype = hardware.dtype(options)
        if dtype == torch.float16 and self.config.overflows_float16:
            raise ModelError(
                "This model's activations overflow in float16. Set dtype='bfloat16', or on a GPU "
                "without it dtype='float32', with quantization='int4' if memory is short."
            )
        keeps_stored = hardware.uses_cpp_kernels(options) and dtype.itemsize == _FLOAT32
        footprint = self._footprint(
            TPGroup(tp_group.rank, tp_group.size),  # without the collectives
            stored=self._stored,
            arithmetic=hardware.activation_dtype(options),
            kept=self._stored if keeps_stored else dtype,
            quantization=options.quantization,
            lora=options.lora_config,
        )
        specs = self.config.decoder.attention
        layout = self.cache_layout
        cached = sum(specs[layer].cached_per_token(tp_group) for layer in layout.buffer_layers)
        per_token = layout.groups * cached * hardware.kv_dtype(options).itemsize
        state = sum(
            spec.state_bytes(tp_group, hardware.activation_dtype(options)) for spec in specs
        )
        if layout.tokens_per_state:
            per_token += -(-state // layout.tokens_per_state)
        return MemoryEstimate(footprint, per_token, state_bytes=layout.state_slots(0) * state)

    def step_bytes(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup, step: StepSize
    ) -> int:
        """The tower, the layers and the sampler run in turn, so only the largest counts.

        The CPU's tuned kernels keep the tower's buffers for replay, so there those add up.
        """
        itemsize = hardware.activation_dtype(options).itemsize
        fused = hardware.uses_cpp_kernels(options)
        samples = min(options.max_sampled_rows, step.tokens)
        logit_bytes = samples * SAMPLER_BYTES_PER_LOGIT
        hidden_states = step.tokens * self.config.decoder.image_row_width * itemsize
        scratch = _ATTENTION_SCRATCH_BYTES if hardware.is_gpu else 0
        tiles = max(step.tiles, step.item_tiles)
        tower = tiles * self._tile_bytes(itemsize, fused)
        kept = tower - tiles * self._pixel_bytes() if fused else 0
        rest = max(
            step.tokens * self._token_bytes(itemsize, fused, tp_group) + scratch,
            2 * hidden_states + logit_bytes * self.config.decoder.vocab_size,
        )
        # The encoder's outputs, until they are merged, take as much as the hidden states.
        # An item that is larger than a step stays until its last token, whatever the cache's size.
        held_rows = (step.item_tiles - 1) * self.rows_per_tile
        # So does the previous one. The tuned kernels also keep its parts, and their concatenation.
        copies = 4 if fused else 2
        held = copies * held_rows * self.config.decoder.image_row_width * itemsize
        if hardware.is_gpu:
            specs = self.config.decoder.attention
            held += sum(_expansion_size(spec, tp_group) for spec in specs) * itemsize
        return hidden_states + held + max(tower, kept + rest)

    def graph_bytes(self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup) -> int:
        """Graphs share one pool, which permanently holds the largest graph's activations."""
        if not (hardware.is_gpu and options.wants_graphs):
            return 0
        itemsize = hardware.dtype(options).itemsize
        # The logits: from the head, gathered, joined, in float32, and in the output buffer.
        logit = (1 if tp_group.size == 1 else 3) * itemsize + 2 * _FLOAT32
        row = self._token_bytes(itemsize, False, tp_group) + logit * self.config.decoder.vocab_size
        return _GRAPH_BYTES + min(options.max_sampled_rows, _MAX_GRAPH_BATCH) * row

    def prefill_graph_bytes(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup, step: StepSize
    ) -> int:
        """The tower's and the layers' tensors differ in size, so they may not share their blocks.

        Both also have buffers: the decoder for its embeddings, the tower for its patches and rows.
        """
        itemsize = hardware.dtype(options).itemsize
        tower = self.config.tower
        row = self.config.decoder.image_row_width * itemsize
        token = self._token_bytes(itemsize, False, tp_group) + row
        buffers = tower.side**2 * tower.width * itemsize + self.rows_per_tile * row
        tile = self._tile_bytes(itemsize, False) + buffers
        return _PREFILL_GRAPH_BYTES + step.tokens * token + step.tiles * tile

    def _heads(self, tp_group: TPGroup) -> int:
        return min(length(spec.shard(tp_group).heads) for spec in self.config.decoder.attention)

    def _tile_bytes(self, itemsize: int, fused: bool) -> int:
        tower = self.config.tower
        # A block's MLP runs beside five copies of the hidden states, and q, k and v.
        patch = 8 * tower.width + (1 if fused else 3 + tower.gated_mlp) * tower.mlp_width
        return (tower.side**2 + 1) * patch * itemsize + self._pixel_bytes()

    def _pixel_bytes(self) -> int:
        return 2 * 3 * self.config.tower.tile_size**2 * _FLOAT32

    def _token_bytes(self, itemsize: int, fused: bool, tp_group: TPGroup) -> int:
        """Returns one token's activation bytes at the widest point of a layer."""
        decoder = self.config.decoder
        copies = 1 if fused else 4  # gate, up, the activation and their product
        widths = [_attention_width(spec, tp_group) for spec in set(decoder.attention)]
        widths.append(copies * decoder.mlp_width // tp_group.size)
        if experts := decoder.experts:
            # Each of a token's experts has an input, an output, and a weighted float32 output.
            io_width = (3 + _FLOAT32 // itemsize) * decoder.hidden
            widths.append(
                experts.routing.active * (copies * experts.width // tp_group.size + io_width)
            )
        return (5 * decoder.hidden + max(widths)) * itemsize


def _expansion_size(attention: AttentionConfig, tp_group: TPGroup) -> int:
    """The elements of the matrix with which a GPU expands a layer's latents for prefill."""
    if not isinstance(attention, LatentAttentionConfig):
        return 0
    heads = length(attention.shard(tp_group).heads)
    return heads * (attention.nope_size + attention.value_size) * attention.latent_size


def _attention_width(attention: AttentionConfig, tp_group: TPGroup) -> int:
    """Returns the elements that one token's attention holds at once."""
    heads = length(attention.shard(tp_group).heads)
    cached = attention.cached_per_token(tp_group)
    if isinstance(attention, DeltaNetConfig):
        # Both sides of the convolution, and the output: plain, normalised, its gate, and gated.
        return 2 * attention.channels(tp_group) + 4 * heads * attention.value_size
    if isinstance(attention, LatentAttentionConfig):
        # Four copies of a query: projected to the latent space, joined with its rotary part,
        # after attention, and reordered by head.
        return heads * (4 * cached + 2 * attention.nope_size) + 2 * cached
    is_gated = isinstance(attention, GroupedAttentionConfig) and attention.output_gate
    return (4 if is_gated else 3) * heads * attention.rotary_size + 2 * cached
