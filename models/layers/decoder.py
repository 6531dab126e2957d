"""The Llama-style decoder: pre-norm blocks on one flat axis of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from foveate.models.kernels.reference import Activation, LayerCache, PagedBatch
from foveate.models.layers.attention import AttentionConfig, GroupedAttentionConfig, StepContext
from foveate.models.layers.experts import ExpertsConfig, MixtureOfExperts
from foveate.models.layers.linear import Linear
from foveate.models.layers.mlp import ACTIVATIONS, GatedMlp
from foveate.models.layers.norm import RmsNorm
from foveate.models.layers.rope import Rope, RopeConfig
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

_TABLE_WIDTH_MULTIPLE = 64  # block tables are padded, since CPU replay needs unchanged shapes
_LAYER_TYPES = ("full_attention", "sliding_attention")
# By `model_type`, the defaults that differ from Llama's.
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": {},
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
}


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden: int
    layers: int
    mlp_width: int
    mlp_bias: bool
    activation: Activation
    eps: float
    max_positions: int
    tied_head: bool
    eos_ids: frozenset[int]
    attention: AttentionConfig
    rope: RopeConfig
    experts: ExpertsConfig | None = None

    @classmethod
    def read(
        cls,
        config: Config,
        defaults: Mapping[str, Any] | None = None,
        attention: AttentionConfig | None = None,
    ) -> "DecoderConfig":
        """`defaults` holds the values of omitted keys, where they differ from Llama's."""
        defaults = defaults or config.choice("model_type", "llama", _DEFAULTS)
        config = replace(config, defaults=defaults)
        config.expect(is_causal=True, per_layer_config={})
        # A windowed layer is a full one here, since the context is limited to the window.
        if any(kind not in _LAYER_TYPES for kind in config.get("layer_types", list[str]())):
            raise config.unsupported("layer_types", f"may hold only {' and '.join(_LAYER_TYPES)}")
        hidden = config.size("hidden_size", 4096)
        attention = attention or GroupedAttentionConfig.read(config, hidden)
        max_positions = config.size("max_position_embeddings", 2048)
        window = defaults.get("sliding_window")
        if "sliding_window" in config.values:  # null turns it off
            window = config.optional("sliding_window", int)
        return cls(
            vocab_size=config.size("vocab_size", 32000),
            hidden=hidden,
            layers=config.size("num_hidden_layers", 32),
            mlp_width=config.size("intermediate_size", 11008),
            mlp_bias=config.get("mlp_bias", False),
            activation=config.choice("hidden_act", "silu", ACTIVATIONS),
            eps=config.get("rms_norm_eps", 1e-6),
            # There is no sliding-window attention, so the context is limited to the window.
            max_positions=min(max_positions, window or max_positions),
            tied_head=config.get("tie_word_embeddings", False),
            eos_ids=config.ids("eos_token_id"),
            attention=attention,
            rope=RopeConfig.read(config, attention.rotary_size),
        )


class DecoderLayer:
    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        self._tp_group = weights.tp_group
        self._attention = config.attention.build(weights / "self_attn", config.hidden)
        self._attention_norm = RmsNorm(weights / "input_layernorm", config.hidden, config.eps)
        self._mlp_norm = RmsNorm(weights / "post_attention_layernorm", config.hidden, config.eps)
        self._mlp = (
            MixtureOfExperts(weights / "mlp", config.experts, config.hidden, config.activation)
            if config.experts is not None and config.experts.covers(index)
            else GatedMlp(
                weights / "mlp", config.hidden, config.mlp_width, config.activation, config.mlp_bias
            )
        )

    def attend(self, x: Tensor, cache: LayerCache, step: StepContext) -> Tensor:
        part = self._attention(self._attention_norm(x), self._residual(x), cache, step)
        return self._tp_group.all_reduce(part)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._tp_group.all_reduce(self._mlp(self._mlp_norm(x), self._residual(x)))

    def _residual(self, x: Tensor) -> Tensor | None:
        """The ranks' outputs are summed, so only rank 0 adds the residual."""
        return x if self._tp_group.rank == 0 else None


class Decoder:
    def __init__(self, body: Weights, head: Weights, config: DecoderConfig) -> None:
        body = body.for_decoder()
        self._kernels = body.kernels
        self._tp_group = body.tp_group
        self.config = config
        self._vocab_shard = body.tp_group.shard(config.vocab_size)
        shape = (config.vocab_size, config.hidden)
        # Kept in the stored dtype. `embed` converts only the rows that it looks up.
        self._embeddings = body.stored("embed_tokens.weight", *shape)[self._vocab_shard].to(
            body.kernels.device, copy=True
        )
        tied = config.tied_head and not head.has("weight")
        self._head = Linear(
            head.for_decoder(),
            self._embeddings if tied else head.stored("weight", *shape)[self._vocab_shard],
        )
        self._layers = [DecoderLayer(body / "layers" / i, config, i) for i in range(config.layers)]
        self._norm = RmsNorm(body / "norm", config.hidden, config.eps)
        self._rope = Rope(config.rope, body.kernels.device, body.kernels.dtype)
        self._replayer = body.kernels.replayer(partial(_run_from_tensors, self._layers))

    def allocate_cache(self, blocks: int, block_size: int) -> list[LayerCache]:
        return [
            self.config.attention.allocate_cache(self._kernels, self._tp_group, blocks, block_size)
            for _ in self._layers
        ]

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._tp_group.size == 1:
            return self._embeddings.index_select(0, token_ids).to(self._kernels.dtype)
        local_ids = token_ids - self._vocab_shard.start
        clamped = local_ids.clamp(0, len(self._embeddings) - 1)
        rows = self._embeddings.index_select(0, clamped).to(self._kernels.dtype)
        return self._tp_group.all_reduce(rows.masked_fill_((clamped != local_ids)[:, None], 0))

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        long_rope: Tensor,
        caches: list[LayerCache],
        batch: PagedBatch,
        output_rows: Tensor | None = None,
    ) -> Tensor:
        """The last layer's output, for the tokens at `output_rows` or for all."""
        cos, sin = self._rope(positions, long_rope)
        if output_rows is not None or not self._replayer.enabled:
            return _run_layers(self._layers, caches, x, StepContext(batch, cos, sin), output_rows)
        padding = -batch.block_tables.shape[1] % _TABLE_WIDTH_MULTIPLE
        tables = functional.pad(batch.block_tables, (0, padding))
        return self._replayer(
            caches, x, cos, sin, batch.slots, batch.query_starts, batch.lengths, tables
        )

    def logits(self, hidden: Tensor) -> Tensor | None:
        """float32 logits on rank 0. The other ranks send their shard and get None."""
        logits = self._tp_group.gather_columns(
            self._head(self._norm(hidden)), self.config.vocab_size
        )
        return None if logits is None else logits.float()


def _run_from_tensors(
    layers: list[DecoderLayer],
    caches: list[LayerCache],
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *batch: Tensor,
) -> Tensor:
    """Not a method: a reference cycle through the replayer would delay freeing the weights."""
    return _run_layers(layers, caches, x, StepContext(PagedBatch(*batch), cos, sin))


def _run_layers(
    layers: list[DecoderLayer],
    caches: list[LayerCache],
    x: Tensor,
    step: StepContext,
    output_rows: Tensor | None = None,
) -> Tensor:
    for layer, cache in zip(layers, caches, strict=True):
        x = layer.attend(x, cache, step)
        if output_rows is not None and layer is layers[-1]:
            x = x.index_select(0, output_rows)  # other tokens are needed only for the KV cache
            if not len(x):
                break
        x = layer.feed_forward(x)
    return x
