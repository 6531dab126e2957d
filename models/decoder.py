"""The Llama-style decoder: pre-norm blocks on one flat axis of tokens."""

from dataclasses import dataclass

from torch import Tensor

from foveate.models.attention import AttentionConfig, GroupedAttentionConfig, StepContext
from foveate.models.config import Config
from foveate.models.kernels.twins import Activation, LayerCache, PagedBatch
from foveate.models.layers import ACTIVATIONS, GatedMlp, Linear, RmsNorm
from foveate.models.rope import Rope, RopeConfig
from foveate.models.weights import Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderDefaults:
    """What a config means by leaving a key out. These values are Llama's."""

    vocab_size: int = 32000
    layers: int = 32
    mlp_width: int = 11008
    kv_heads: int | None = None
    max_positions: int = 2048
    eps: float = 1e-6
    sliding_window: int | None = None


DECODER_TYPES = {
    "llama": DecoderDefaults(),
    "mistral": DecoderDefaults(
        mlp_width=14336, kv_heads=8, max_positions=131072, sliding_window=4096
    ),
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
    attention: AttentionConfig
    rope: RopeConfig

    @classmethod
    def read(cls, config: Config, defaults: DecoderDefaults | None = None) -> "DecoderConfig":
        defaults = defaults or config.choice("model_type", "llama", DECODER_TYPES)
        hidden = config.size("hidden_size", 4096)
        attention = GroupedAttentionConfig.read(config, hidden, defaults.kv_heads)
        max_positions = config.size("max_position_embeddings", defaults.max_positions)
        window = defaults.sliding_window
        if "sliding_window" in config.values:  # null turns it off
            window = config.optional("sliding_window", int)
        return cls(
            vocab_size=config.size("vocab_size", defaults.vocab_size),
            hidden=hidden,
            layers=config.size("num_hidden_layers", defaults.layers),
            mlp_width=config.size("intermediate_size", defaults.mlp_width),
            mlp_bias=config.get("mlp_bias", False),
            activation=config.choice("hidden_act", "silu", ACTIVATIONS),
            eps=config.get("rms_norm_eps", defaults.eps),
            # Attention here never slides, which is exact for as long as the window holds all.
            max_positions=min(max_positions, window or max_positions),
            tied_head=config.get("tie_word_embeddings", False),
            attention=attention,
            rope=RopeConfig.read(config, attention.rotary_size),
        )


class DecoderLayer:
    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        hidden = config.hidden
        self.attention = config.attention.build(weights / "self_attn", hidden)
        self._attention_norm = RmsNorm(weights / "input_layernorm", hidden, config.eps)
        self._mlp_norm = RmsNorm(weights / "post_attention_layernorm", hidden, config.eps)
        self._mlp = GatedMlp(
            weights / "mlp", hidden, config.mlp_width, config.activation, config.mlp_bias
        )

    def __call__(self, x: Tensor, cache: LayerCache, step: StepContext) -> Tensor:
        x = self.attention(self._attention_norm(x), x, cache, step)
        return self._mlp(self._mlp_norm(x), x)


class Decoder:
    def __init__(self, body: Weights, head: Weights, config: DecoderConfig) -> None:
        self._kernels = kernels = body.kernels
        table_shape = (config.vocab_size, config.hidden)
        table = body.stored("embed_tokens.weight", *table_shape)
        self._embeddings = table.to(kernels.device, copy=True)  # widened a row at a time
        if head.has("weight") or not config.tied_head:
            table = head.stored("weight", *table_shape)
        self._head = Linear(head, table)
        del table
        self._layers = [DecoderLayer(body / "layers" / i, config) for i in range(config.layers)]
        self._norm = RmsNorm(body / "norm", config.hidden, config.eps)
        self._rope = Rope(config.rope, kernels.device, kernels.dtype)

    def allocate_cache(self, blocks: int, block_size: int) -> list[LayerCache]:
        return [layer.attention.allocate_cache(blocks, block_size) for layer in self._layers]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embeddings.index_select(0, token_ids).to(self._kernels.dtype)

    def __call__(
        self, x: Tensor, positions: Tensor, caches: list[LayerCache], batch: PagedBatch
    ) -> Tensor:
        step = StepContext(batch, *self._rope(positions))
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, cache, step)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden)).float()
