"""The reference kernels, in plain torch: the interface, the fallback, and the tests' oracle."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.kernels import (
    delta,
    fp8,
    quantized,
    reference_attention,
    reference_latent,
    reference_sampling,
)
from foveate.models.kernels.datatypes import (
    Activation,
    HeadNorm,
    LatentHeads,
    LayerCache,
    LoraMatrices,
    PackedMatrix,
    PagedBatch,
    Replayer,
    Routing,
)
from foveate.models.kernels.quantized import QuantizedWeight
from foveate.models.kernels.reference_attention import attend_segments, rotate

__all__ = [
    "Activation", "HeadNorm", "Kernels", "LatentHeads", "LayerCache", "PackedMatrix", "PagedBatch",
    "Replayer", "Routing",
]  # fmt: skip

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@dataclass(eq=False)
class Kernels:
    """Tuned backends subclass this and keep its signatures."""

    device: torch.device
    dtype: torch.dtype
    name: str = "torch"
    capturable: bool = False  # by a CUDA graph: no decoder kernel synchronizes with the device
    has_fp8_arithmetic: bool = False  # without it, a scheme's fp8 `activations` stay in `dtype`
    expands_latents: bool = False  # whether latent attention prefills in its expanded form
    kv_dtype: torch.dtype = field(init=False)  # `dtype`, or else set to fp8 before a model loads

    delta_rule = staticmethod(delta.delta_rule)
    gate = staticmethod(delta.gate)
    paged_attention = staticmethod(reference_attention.paged_attention)
    prefix_attention = staticmethod(reference_latent.prefix_attention)
    expanded_attention = staticmethod(reference_latent.expanded_attention)
    add_gumbel_noise = staticmethod(reference_sampling.add_gumbel_noise)

    def __post_init__(self) -> None:
        self.kv_dtype = self.dtype

    def reusing_memory(self) -> AbstractContextManager[None]:
        """Pools the outputs of layers with equal shapes. Do not keep those outputs for long."""
        return nullcontext()

    def replayer(self, function: Callable[..., Tensor], kept_rows: int = 0) -> Replayer:
        """Calls on up to `kept_rows` rows are worth replaying even if their shapes alternate."""
        return Replayer(function)

    def pack(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, gated: bool = False
    ) -> PackedMatrix:
        """Prepares `weight`, [outputs, inputs] or a stack of such. Gated rows are gate, then up.

        A quantized weight is not copied again, so it must not be a view of a larger one.
        """
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        rows, inputs = weight.shape[-2:]
        outputs = rows // 2 if gated else rows

        def stacked(part: Tensor) -> Tensor:
            return part.reshape(-1, *part.shape[-2:]).to(self.device).contiguous()

        if isinstance(weight, Tensor):
            values = stacked(weight.to(self.device, self.dtype, copy=True))
            return PackedMatrix(values, bias, inputs, outputs, gated)
        values = stacked(weight.values)
        scales = stacked(weight.scales)
        zeros = None if weight.zeros is None else stacked(weight.zeros)
        return PackedMatrix(values, bias, inputs, outputs, gated, weight.scheme, scales, zeros)

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        """activation(x @ matrix.T + bias) + residual, or activation(gate) * up + residual.

        With a stack, matrix i takes the rows of `x` from group_ends[i - 1] to group_ends[i].
        """
        if self.has_fp8_arithmetic and fp8.takes_fp8_inputs(matrix.scheme):
            x = fp8.round_rows(x)
        if group_ends is None:
            out = _matmul(x, matrix, 0)
        else:
            groups = x.tensor_split(group_ends[:-1].tolist())
            out = torch.cat([_matmul(rows, matrix, n) for n, rows in enumerate(groups)])
        return _activate(out, activation, matrix.gated, residual)

    def add_lora(
        self,
        x: Tensor,
        product: Tensor,
        lora: LoraMatrices,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Adds each row's x @ a.T @ b to `product`, and ends as `linear` does. May overwrite it."""
        slots, _, max_rank, _ = lora.a.shape
        arange = partial(torch.arange, device=x.device)
        in_slot = lora.row_slots[: len(x), None] == arange(slots)  # [rows, slots]
        in_rank = arange(max_rank) < lora.ranks[..., None]  # [slots, parts, max rank]
        reduced = torch.einsum("ti,spri->tspr", x, lora.a)
        reduced = reduced.where(in_slot[:, :, None, None] & in_rank, 0)
        columns = arange(product.shape[1])
        for part, (start, end) in enumerate(pairwise(lora.part_starts)):
            added = reduced[:, :, part].flatten(1) @ lora.b.flatten(0, 1)
            product = product + added.where((start <= columns) & (columns < end), 0)
        return _activate(product, activation, lora.gated, residual)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _rms_norm(x, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        """Rotates queries and keys, stores keys and values, and returns [tokens, heads, size].

        `qkv` is [tokens, (heads + 2 * kv_heads) * size]; `cos` and `sin` are [tokens, size / 2],
        or narrower if only a head's first dimensions rotate. `norm` comes before the rotation.
        """
        _, kv_heads, block_size, size = cache.keys.shape
        heads = qkv.unflatten(-1, (-1, size))
        unrotated = heads[:, :-kv_heads]
        if norm is not None:
            queries = _rms_norm(unrotated[:, :-kv_heads], norm.query, norm.eps)
            keys = _rms_norm(unrotated[:, -kv_heads:], norm.key, norm.eps)
            unrotated = torch.cat([queries, keys], dim=1)
        rotated = rotate(unrotated, cos, sin)
        places = (slots // block_size, slice(None), slots % block_size)
        fp8.write(cache.keys, places, rotated[:, -kv_heads:])
        fp8.write(cache.values, places, heads[:, -kv_heads:])
        return rotated[:, :-kv_heads]

    def rotate_and_cache_latent(
        self,
        queries: LatentHeads,
        key: LatentHeads,
        cos: Tensor,
        sin: Tensor,
        cache: LayerCache,
        slots: Tensor,
    ) -> Tensor:
        """Concatenates latent and rotated rotary parts. Caches the key, returns the queries."""
        joined = torch.cat([key.latent, rotate(key.rotary, cos, sin)], dim=-1)
        fp8.write(cache.keys.flatten(0, 2), slots, joined[:, 0])
        return torch.cat([queries.latent, rotate(queries.rotary, cos, sin)], dim=-1)

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        activation: Activation,
        cache: delta.RecurrentCache,
        batch: delta.StateBatch,
    ) -> Tensor:
        return _ACTIVATIONS[activation](delta.causal_conv(x, weight, cache, batch))

    def rotate_packed(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotates the queries and keys of a tower's [patches, 3 * width] in place, and returns it.

        `cos` and `sin` are float32 [patches, head size / 2].
        """
        heads = qkv.view(len(qkv), 3, -1, 2 * cos.shape[1])
        for part in (heads[:, 0], heads[:, 1]):
            part.copy_(rotate(part.float(), cos, sin))
        return qkv

    def packed_attention(self, qkv: Tensor, lengths: Sequence[int], heads: int) -> Tensor:
        """Full attention within consecutive segments of these lengths: tiles, images or windows.

        From [patches, 3 * width] to [patches, width]. Memory is linear in the patches.
        """
        return torch.cat([attend_segments(part, 1, heads) for part in qkv.split(list(lengths))])

    def segment_attention(self, qkv: Tensor, reach: Tensor, heads: int) -> Tensor:
        """`packed_attention` with its segments on the device, as a CUDA graph needs them.

        `reach` is [patches, 2]: the patches of each one's segment that come before it, and after.
        """
        lengths = reach[reach[:, 0] == 0, 1] + 1
        return self.packed_attention(qkv, lengths.tolist(), heads)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, active], from float32 logits.

        `bias` affects which experts are chosen, and not their weights.
        """
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        chosen = (scores if bias is None else scores + bias).topk(routing.active).indices
        weights = scores.gather(1, chosen)
        if routing.normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * routing.scale

    def mix_experts(
        self,
        x: Tensor,
        gate_up: PackedMatrix,
        down: PackedMatrix,
        chosen: Tensor,
        weights: Tensor,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        """The weighted sum of each token's chosen experts, plus the residual."""
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(down.weight), device=x.device)
        ends = torch.searchsorted(experts, numbers, right=True)
        grouped = x.index_select(0, order // chosen.shape[1])
        inner = self.linear(grouped, gate_up, activation, group_ends=ends)
        outputs = self.linear(inner, down, group_ends=ends).index_select(0, order.argsort())
        mixed = (outputs.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(x.dtype)
        return mixed if residual is None else mixed.add_(residual)

    def nucleus_argmax(self, scores: Tensor, noisy: Tensor, top_p: Tensor) -> Tensor:
        """Each row's largest entry of `noisy`, among the tokens that top-p keeps of `scores`.

        A row's best score is 0, and of equal scores the lowest id ranks first. `top_p` is [rows].
        A row with NaN gives any valid id.
        """
        return reference_sampling.nucleus_argmax(scores, noisy, top_p, self.argmax)

    def argmax(self, logits: Tensor) -> Tensor:
        """Each row's first largest entry. NaN counts as the largest."""
        return logits.argmax(dim=-1)


def _activate(
    product: Tensor, activation: Activation | None, gated: bool, residual: Tensor | None
) -> Tensor:
    out, up = product.chunk(2, dim=-1) if gated else (product, None)
    if activation is not None:
        out = _ACTIVATIONS[activation](out)
    if up is not None:
        out = out * up
    return out if residual is None else out + residual


def _matmul(x: Tensor, matrix: PackedMatrix, index: int) -> Tensor:
    if matrix.scheme is None or matrix.scales is None:
        return functional.linear(x, matrix.weight[index], matrix.bias)
    stack = QuantizedWeight(
        matrix.scheme, matrix.inputs, matrix.weight, matrix.scales, matrix.zeros
    )
    return quantized.linear(x, stack[index], matrix.bias)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x32 = x.float()
    normed = x32 * torch.rsqrt(x32.square().mean(-1, keepdim=True) + eps)
    return (weight * normed.to(weight.dtype)).to(x.dtype)  # the weight may be float32
