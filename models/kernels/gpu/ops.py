"""The GPU's `Kernels`: Triton, cuBLAS and torch's FlashAttention."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from foveate.models.kernels.datatypes import (
    Activation,
    LatentHeads,
    LayerCache,
    LoraMatrices,
    PackedMatrix,
    PagedBatch,
    PartialAttention,
)
from foveate.models.kernels.fp8 import FP8, takes_fp8_inputs
from foveate.models.kernels.gpu import attention, delta, experts, latent, nucleus, rotary, rowwise
from foveate.models.kernels.gpu.launch import GpuProperties
from foveate.models.kernels.gpu.lora import add_lora
from foveate.models.kernels.gpu.matmul import Groups, matmul
from foveate.models.kernels.gpu.segment_attention import segment_attention
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.reference_attention import attend_segments

# Not cuDNN's, which builds a new plan for each shape. MATH builds a square matrix, but torch
# takes it only for a head size that the others lack, which no published tower has.
_TOWER_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_DEQUANTIZE_ABOVE_ROWS = 64


class CudaKernels(Kernels):
    """Triton launches on the thread's current device, so call these under `current_device`."""

    rotate_and_cache = staticmethod(rotary.rotate_and_cache)
    rotate_packed = staticmethod(rotary.rotate_packed)
    causal_conv = staticmethod(delta.causal_conv)
    delta_rule = staticmethod(delta.delta_rule)
    gate = staticmethod(delta.gate)
    layer_norm = staticmethod(rowwise.norm)
    route = staticmethod(experts.route)
    add_gumbel_noise = staticmethod(rowwise.add_gumbel_noise)
    nucleus_argmax = staticmethod(nucleus.nucleus_argmax)

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: GpuProperties) -> None:
        super().__init__(device, dtype, name="Triton", capturable=True)
        self.has_fp8_arithmetic = gpu.has_fp8
        self.expands_latents = True
        self._gpu = gpu

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        residual = None if residual is None else residual.contiguous()
        if group_ends is not None:
            return matmul(self._gpu, x, matrix, activation, residual, Groups(group_ends))
        if matrix.scales is not None:
            dtype = FP8 if self.has_fp8_arithmetic and takes_fp8_inputs(matrix.scheme) else x.dtype
            if len(x) > _DEQUANTIZE_ABOVE_ROWS and not self._gpu.has_tensor_cores(dtype):
                return super().linear(x, matrix, activation, residual)  # cuBLAS does use them
            return matmul(self._gpu, x, matrix, activation, residual)
        weight = matrix.weight[0]
        is_plain = activation is None and not matrix.gated
        if is_plain and residual is not None and matrix.bias is None:
            return torch.addmm(residual, x, weight.T)
        product = functional.linear(x, weight, matrix.bias)
        if is_plain:
            return product if residual is None else product.add_(residual)
        return rowwise.activate(product, activation, matrix.gated, residual)

    def add_lora(
        self,
        x: Tensor,
        product: Tensor,
        lora: LoraMatrices,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        add_lora(x, product, lora)
        if activation is None and not lora.gated:
            return product if residual is None else product.add_(residual)
        residual = None if residual is None else residual.contiguous()
        return rowwise.activate(product, activation, lora.gated, residual)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.norm(x, weight, None, eps)

    def rotate_and_cache_latent(
        self,
        queries: LatentHeads,
        key: LatentHeads,
        cos: Tensor,
        sin: Tensor,
        cache: LayerCache,
        slots: Tensor,
    ) -> Tensor:
        rotary.join_rotated(key, cos, sin, cache.keys, slots)
        joined = queries.latent.new_empty(*queries.latent.shape[:2], cache.keys.shape[-1])
        return rotary.join_rotated(queries, cos, sin, joined)

    def paged_attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: PagedBatch,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        return attention.paged_attention(self._gpu, queries, cache, batch, scale, window)

    def prefix_attention(
        self, queries: Tensor, cache: LayerCache, batch: PagedBatch, scale: float
    ) -> PartialAttention:
        log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        values = attention.paged_attention(self._gpu, queries, cache, batch, scale, None, log_sums)
        return PartialAttention(values.view(*log_sums.shape, -1), log_sums)

    def expanded_attention(
        self,
        nope: Tensor,
        rotary: Tensor,
        expanded: Tensor,
        prefix: PartialAttention,
        cache: LayerCache,
        batch: PagedBatch,
        scale: float,
    ) -> Tensor:
        return latent.expanded_attention(
            self._gpu, nope, rotary, expanded, prefix, cache, batch, scale
        )

    def packed_attention(self, qkv: Tensor, lengths: Sequence[int], heads: int) -> Tensor:
        """One launch for each run of equal lengths, such as all tiles or an image's windows."""
        runs = [(length, len(list(run))) for length, run in groupby(lengths)]
        parts = qkv.split([length * count for length, count in runs])
        with sdpa_kernel(_TOWER_BACKENDS):
            attended = [
                attend_segments(part, count, heads)
                for part, (_, count) in zip(parts, runs, strict=True)
            ]
        return torch.cat(attended) if len(attended) > 1 else attended[0]

    def segment_attention(self, qkv: Tensor, reach: Tensor, heads: int) -> Tensor:
        return segment_attention(self._gpu, qkv, reach, heads)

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
        groups = experts.sort_by_expert(chosen, len(down.weight))
        gathering = groups._replace(copies=chosen.shape[1])
        inner = matmul(self._gpu, x, gate_up, activation, groups=gathering)
        outputs = matmul(self._gpu, inner, down, groups=groups)
        return experts.mix(outputs, weights, None if residual is None else residual.contiguous())
