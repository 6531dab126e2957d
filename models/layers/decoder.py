"""The Llama-style decoder: pre-norm blocks on one flat axis of tokens."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.nn import functional

from foveate.models.kernels.reference import LayerCache, PagedBatch
from foveate.models.layers.attention import StepContext
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.experts import MixtureOfExperts
from foveate.models.layers.linear import Linear
from foveate.models.layers.mlp import GatedMlp
from foveate.models.layers.norm import RmsNorm
from foveate.models.layers.rope import Rope
from foveate.models.loading.weights import Weights

_TABLE_WIDTH_MULTIPLE = 64  # block tables are padded, since CPU replay needs unchanged shapes
_KEPT_ROWS = 18  # with drafts, steps of up to about this many rows alternate


class DecoderLayer:
    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        self._tp_group = weights.tp_group
        self._attention = config.attention[index].build(weights / "self_attn", config.hidden)
        self._attention_norm = RmsNorm(weights / "input_layernorm", config.hidden, config.eps)
        self._mlp_norm = RmsNorm(weights / "post_attention_layernorm", config.hidden, config.eps)
        self._mlp = (
            MixtureOfExperts(weights / "mlp", config.experts, config.hidden, config.activation)
            if config.experts is not None and index in config.experts.layers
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
        tied = self._embeddings if config.tied_head else None
        self._head = Linear.load_head(head, *shape, self._vocab_shard, tied)
        self._layers = [DecoderLayer(body / "layers" / i, config, i) for i in range(config.layers)]
        self._norm = RmsNorm(body / "norm", config.hidden, config.eps)
        self._rope = Rope(config.rope, body.kernels.device, body.kernels.dtype)
        self._replayer = body.kernels.replayer(partial(_run_from_tensors, self._layers), _KEPT_ROWS)

    def allocate_cache(self, blocks: int, block_size: int) -> list[LayerCache]:
        return [
            spec.allocate_cache(self._kernels, self._tp_group, blocks, block_size)
            for spec in self.config.attention
        ]

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._tp_group.size == 1:
            return self._embeddings.index_select(0, token_ids).to(self._kernels.dtype)
        local_ids = token_ids - self._vocab_shard.start
        clamped = local_ids.clamp(0, len(self._embeddings) - 1)
        rows = self._embeddings.index_select(0, clamped).to(self._kernels.dtype)
        return self._tp_group.all_reduce(rows.masked_fill_((clamped != local_ids)[:, None], 0))

    def merge_image_rows(self, x: Tensor, tokens: Tensor, rows: Tensor) -> list[Tensor]:
        """Puts encoder rows at these tokens of `x`. Returns the `deepstack` argument of a call."""
        embeddings, *features = rows.split(self.config.hidden, dim=1)
        x.index_copy_(0, tokens, embeddings)
        return [x.new_zeros(x.shape).index_copy_(0, tokens, own) for own in features]

    def __call__(
        self,
        x: Tensor,
        inputs: Mapping[str, Tensor],
        caches: list[LayerCache],
        output_rows: Tensor | None = None,
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        """The last layer's output, for the tokens at `output_rows` or for all.

        `inputs` are the step's, by name. `deepstack[i]` is added to the output of layer i.
        """
        batch = PagedBatch(
            *(inputs[name] for name in ("slots", "starts", "lengths", "tables", "key_ends"))
        )
        cos, sin = self._rope(inputs["positions"], inputs["long_rope"])
        if output_rows is not None or deepstack or not self._replayer.enabled:
            step = StepContext(batch, cos, sin)
            return _run_layers(self._layers, caches, x, step, output_rows, deepstack)
        padding = -batch.block_tables.shape[1] % _TABLE_WIDTH_MULTIPLE
        tables = functional.pad(batch.block_tables, (0, padding))
        return self._replayer(
            caches,
            x,
            cos,
            sin,
            batch.slots,
            batch.query_starts,
            batch.lengths,
            tables,
            batch.key_ends,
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
    deepstack: Sequence[Tensor] = (),
) -> Tensor:
    for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
        x = layer.attend(x, cache, step)
        if output_rows is not None and layer is layers[-1]:
            x = x.index_select(0, output_rows)  # other tokens are needed only for the KV cache
            deepstack = [features.index_select(0, output_rows) for features in deepstack]
            if not len(x):
                break
        x = layer.feed_forward(x)
        if index < len(deepstack):
            x += deepstack[index]
    return x
