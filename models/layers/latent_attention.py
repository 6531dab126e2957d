"""DeepSeek's multi-head latent attention (MLA). The cache holds a latent and a rotary key.

A cached latent is never expanded to heads: queries are projected into the latent space, and the
results back out. The attention kernel sees one KV head, whose values are the first part of its
keys. On a GPU, a step that prefills does expand its own tokens' latents, which saves arithmetic.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.models.kernels.reference import LatentHeads, LayerCache, PackedMatrix
from foveate.models.layers.attention import Attention, AttentionConfig, StepContext
from foveate.models.layers.linear import Linear
from foveate.models.layers.norm import RmsNorm
from foveate.models.layers.rope import pairs_as_halves
from foveate.models.loading.config import Config
from foveate.models.loading.matrices import MatrixSpec, load_dense
from foveate.models.loading.weights import Weights
from foveate.models.parallel import scaled

_LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps says


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttentionConfig(AttentionConfig):
    latent_size: int
    nope_size: int  # of a query or key, without its rotary part
    value_size: int

    @classmethod
    def read(cls, config: Config) -> "LatentAttentionConfig":
        if config.optional("q_lora_rank", int) or "q_lora_rank" not in config.values:
            raise config.unsupported(
                "q_lora_rank", "must be null, as in every published DeepSeek-VL2"
            )
        config.expect(attention_bias=False)
        config.ignore("num_key_value_heads")  # all heads share one latent
        latent_size = config.size("kv_lora_rank", 512)
        return cls(
            heads=config.size("num_attention_heads", 32),
            kv_heads=1,
            head_size=latent_size + config.size("qk_rope_head_dim", 64),
            latent_size=latent_size,
            nope_size=config.size("qk_nope_head_dim", 128),
            value_size=config.size("v_head_dim", 128),
        )

    def build(self, weights: Weights, hidden: int) -> Attention:
        return LatentAttention(weights, self, hidden)


class LatentAttention:
    def __init__(self, weights: Weights, config: LatentAttentionConfig, hidden: int) -> None:
        self._kernels = weights.kernels
        self._config = config
        shard = config.shard(weights.tp_group).heads
        latent = config.latent_size
        nope = config.nope_size
        rotary = config.rotary_size
        self._scale = (nope + rotary) ** -0.5

        query_rows = torch.arange(config.heads * (nope + rotary), device="cpu")
        own_heads = query_rows.view(config.heads, -1)[shard]
        own_rows = pairs_as_halves(own_heads, nope, nope + rotary).flatten()
        self._queries = Linear.load(weights, {"q_proj": len(query_rows)}, hidden, rows=[own_rows])
        key_rows = pairs_as_halves(
            torch.arange(config.head_size, device="cpu"), latent, config.head_size
        )
        self._compress = Linear.load(
            weights, {"kv_a_proj_with_mqa": len(key_rows)}, hidden, rows=[key_rows]
        )
        self._norm = RmsNorm(weights / "kv_a_layernorm", latent, _LATENT_NORM_EPS)
        per_head = nope + config.value_size
        spec = MatrixSpec(
            {"kv_b_proj": config.heads * per_head}, latent, rows=[scaled(shard, per_head)]
        )
        expand = load_dense(weights, spec).view(-1, per_head, latent)
        self._into_latent = Linear(weights, expand[:, :nope].transpose(1, 2))
        self._out_of_latent = Linear(weights, expand[:, nope:])
        self._expand = self._expansion() if self._kernels.expands_latents else None
        self._out = Linear.load_columns(
            weights / "o_proj",
            hidden,
            config.heads * config.value_size,
            scaled(shard, config.value_size),
        )

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, step: StepContext
    ) -> Tensor:
        config = self._config
        latent, rotary_key = self._compress(x).split([config.latent_size, config.rotary_size], -1)
        queries = self._queries(x).view(len(x), -1, config.nope_size + config.rotary_size)
        nope, rotary = queries.split([config.nope_size, config.rotary_size], -1)
        query = LatentHeads(_by_head(self._into_latent, nope), rotary)
        key = LatentHeads(self._norm(latent)[:, None], rotary_key[:, None])
        joined = self._kernels.rotate_and_cache_latent(
            query, key, step.cos, step.sin, cache, step.batch.slots
        )
        batch = step.batch
        if self._expand is None or config.window or len(x) <= len(batch.lengths):
            latents = self._kernels.paged_attention(
                joined, cache, batch, self._scale, config.window
            )
            values = _by_head(self._out_of_latent, latents.view(len(x), -1, config.latent_size))
            return self._out(values.flatten(1), residual=residual)

        prefix = self._kernels.prefix_attention(joined, cache, batch, self._scale)
        prefix = prefix._replace(values=_by_head(self._out_of_latent, prefix.values))
        expanded = self._kernels.linear(key.latent[:, 0], self._expand).view(*nope.shape[:2], -1)
        values = self._kernels.expanded_attention(
            nope, joined[..., config.latent_size :], expanded, prefix, cache, batch, self._scale
        )
        return self._out(values, residual=residual)

    def _expansion(self) -> PackedMatrix:
        """From a latent to each head's key and value.

        It is read back from the two stacks, so that both forms have the same quantized weights.
        """
        heads = len(self._into_latent.matrix.weight)

        def transposed(stack: Linear) -> Tensor:  # [heads, inputs, outputs]
            size = stack.matrix.inputs
            identity = torch.eye(size, dtype=self._kernels.dtype, device=self._kernels.device)
            return _by_head(stack, identity[:, None].expand(-1, heads, -1)).transpose(0, 1)

        keys = transposed(self._into_latent)
        values = transposed(self._out_of_latent).transpose(1, 2)
        return self._kernels.pack(torch.cat([keys, values], dim=1).flatten(0, 1))


def _by_head(stack: Linear, x: Tensor) -> Tensor:
    """Multiplies each head of [tokens, heads, size] by its matrix in the stack."""
    tokens, heads, _ = x.shape
    ends = torch.arange(tokens, (heads + 1) * tokens, tokens, device=x.device)
    out = stack(x.transpose(0, 1).flatten(0, 1), group_ends=ends)
    return out.view(heads, tokens, -1).transpose(0, 1)
