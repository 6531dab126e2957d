"""Python bindings of the C++ kernels, which take and give float32 whatever their arithmetic."""

import functools
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.models.kernels import _cpu
from foveate.models.kernels.cpu.addresses import (
    ACTIVATIONS,
    ATTENTION,
    LINEAR,
    LORA,
    NORM,
    PACKED_ROTARY,
    RESAMPLE,
    ROTARY,
    address,
    paged,
)
from foveate.models.kernels.cpu.delta import DeltaKernels
from foveate.models.kernels.cpu.packing import LAYOUTS, CpuMatrix, InstructionSet, Packer
from foveate.models.kernels.datatypes import (
    Activation,
    HeadNorm,
    LayerCache,
    LoraMatrices,
    PackedMatrix,
    PagedBatch,
)
from foveate.models.kernels.quantized import QuantizedWeight


def instruction_sets() -> list[str]:
    """The instruction sets that this processor supports, best first."""
    return [name for name, *_ in _cpu.instruction_sets()]


class CpuKernels(DeltaKernels):
    _REPLAYABLE = (
        "linear", "add_lora", "layer_norm", "rotate_and_cache", "paged_attention", "rotate_packed",
        "packed_attention", "causal_conv", "delta_rule", "gate",
    )  # fmt: skip

    def __init__(
        self,
        threads: int,
        instruction_set: str | None = None,
        *,
        bfloat16: bool = False,
        int8_attention: bool = False,
    ) -> None:
        """`bfloat16` is for weights, the KV cache and, where the CPU has it, the arithmetic.

        `int8_attention` is for the tower's.
        """
        index = instruction_sets().index(instruction_set) if instruction_set else 0
        super().__init__(functools.partial(_cpu.run, index, threads))
        chosen = InstructionSet(*_cpu.instruction_sets()[index])
        self.name = chosen.name
        if bfloat16:
            self.name += f" (bfloat16 {'arithmetic' if chosen.has_bfloat16 else 'storage'})"
        self.kv_dtype = torch.bfloat16 if bfloat16 else torch.float32
        self._panel = chosen.panel
        self._int8_attention = int8_attention
        self._pack = Packer(chosen, self._run, bfloat16)

    def pack(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, gated: bool = False
    ) -> PackedMatrix:
        return self._pack(weight, bias, gated)

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        x = x.contiguous()
        rows = x.shape[0]
        if not isinstance(matrix, CpuMatrix) or matrix.weight.shape[3] != self._panel:
            raise ValueError(f"this matrix was not packed for {self.name}")
        groups, panels, _, _ = matrix.weight.shape
        weight, scales, bias, *quantization = matrix.arguments
        out = self._empty(rows, matrix.outputs)
        self._call(
            LINEAR, address(x, (rows, matrix.inputs)), weight, scales, bias,
            0 if residual is None else address(residual, (rows, matrix.outputs)),
            out.data_ptr(),
            0 if group_ends is None else address(group_ends, (groups,), torch.int64),
            groups, rows, matrix.inputs, panels, matrix.outputs,
            matrix.layout, ACTIVATIONS[activation], matrix.gated, *quantization,
        )  # fmt: skip
        return out

    def add_lora(
        self,
        x: Tensor,
        product: Tensor,
        lora: LoraMatrices,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = x.contiguous()
        rows, columns = product.shape
        slots, parts, max_rank, inputs = lora.a.shape
        out = self._empty(rows, columns // 2) if lora.gated else product
        slot_count = max(len(lora.row_slots), rows * lora.slot_stride)
        self._call(
            LORA, address(x, (rows, inputs)),
            address(lora.a, (slots, parts, max_rank, inputs)),
            address(lora.b, (slots, max_rank, columns)),
            address(lora.ranks, (slots, parts), torch.int64),
            address(lora.part_starts, (parts + 1,), torch.int64),
            address(lora.row_slots, (slot_count,), torch.int64),
            0 if residual is None else address(residual, (rows, out.shape[1])),
            address(product, (rows, columns)), out.data_ptr(),
            rows, inputs, columns, slots, parts, max_rank, lora.slot_stride,
            ACTIVATIONS[activation], lora.gated,
        )  # fmt: skip
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.layer_norm(x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Without a bias, the extension computes RMSNorm."""
        x = x.contiguous()
        rows, width = x.shape
        out = self._empty(rows, width)
        self._call(
            NORM,
            address(x, (rows, width)),
            address(weight, (width,)),
            0 if bias is None else address(bias, (width,)),
            out.data_ptr(), rows, width, eps,
        )  # fmt: skip
        return out

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: LayerCache,
        slots: Tensor,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        pages = cache.keys.shape
        blocks, kv_heads, block_size, size = pages
        tokens, width = qkv.shape
        heads = width // size - 2 * kv_heads
        half = cos.shape[-1]
        cached = self.kv_dtype
        queries = self._empty(tokens, heads, size)
        self._call(
            ROTARY,
            address(qkv, (tokens, (heads + 2 * kv_heads) * size)),
            address(cos, (tokens, half)),
            address(sin, (tokens, half)),
            address(slots, (tokens,), torch.int64),
            queries.data_ptr(),
            address(cache.keys, pages, cached), address(cache.values, pages, cached),
            address(norm.query, (size,)) if norm else 0,
            address(norm.key, (size,)) if norm else 0,
            tokens, heads, kv_heads, size, blocks, block_size, norm.eps if norm else 0.0,
            2 * half, LAYOUTS[cached],
        )  # fmt: skip
        return queries

    def paged_attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: PagedBatch,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        queries = queries.contiguous()
        tokens, heads, size = queries.shape
        blocks, kv_heads, block_size, value_size = cache.values.shape
        sequences, table_width = batch.block_tables.shape
        out = self._empty(tokens, heads * value_size)
        self._call(
            ATTENTION, address(queries, (tokens, heads, size)), heads * size,
            *paged(cache.keys, (blocks, kv_heads, block_size, size), self.kv_dtype),
            *paged(cache.values, (blocks, kv_heads, block_size, value_size), self.kv_dtype),
            out.data_ptr(),
            address(batch.query_starts, (sequences + 1,), torch.int64),
            address(batch.lengths, (sequences,), torch.int64),
            address(batch.block_tables, (sequences, table_width), torch.int64),
            address(batch.key_ends, (tokens,), torch.int64),
            sequences, table_width, tokens, heads, kv_heads, blocks, block_size, window or 0, scale,
            LAYOUTS[self.kv_dtype], False,
        )  # fmt: skip
        return out

    def rotate_packed(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        patches, half = cos.shape
        heads = qkv.shape[1] // (6 * half)
        self._call(
            PACKED_ROTARY,
            address(qkv, (patches, 6 * heads * half)),
            address(cos, (patches, half)),
            address(sin, (patches, half)),
            patches, heads, 2 * half,
        )  # fmt: skip
        return qkv

    def packed_attention(self, qkv: Tensor, lengths: Sequence[int], heads: int) -> Tensor:
        patches = qkv.shape[0]
        size = qkv.shape[1] // (3 * heads)
        page = (1, heads, patches, size)  # all keys are one page, and so are all values
        queries = address(qkv, (patches, 3 * heads * size))
        _, keys, values = qkv.view(1, patches, 3, heads, size).permute(2, 0, 3, 1, 4)
        counts = torch.tensor(lengths, dtype=torch.int64)
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int64)
        if self._recording:
            self._recording.kept_alive += [counts, starts]
        out = self._empty(patches, heads * size)
        self._call(
            ATTENTION, queries, qkv.shape[1], *paged(keys, page), *paged(values, page),
            out.data_ptr(), starts.data_ptr(), counts.data_ptr(), 0, 0,
            len(lengths), 0, patches, heads, heads, 1, patches, 0, size**-0.5,
            LAYOUTS[torch.float32], self._int8_attention,
        )  # fmt: skip
        return out

    def argmax(self, logits: Tensor) -> Tensor:
        # NumPy's argmax is vectorised, and does not wake torch's thread pool.
        return torch.from_numpy(logits.numpy().argmax(axis=-1))


def resample(
    pixels: NDArray[np.uint8],
    starts: NDArray[np.int32],
    weights: NDArray[np.int32],
    out: NDArray[np.uint8],
    across: bool,
    instruction_set: int = 0,
) -> None:
    """One pass of a resize, along the rows or down the columns. Pillow is its reference."""
    rows, columns, _ = pixels.shape
    outputs, taps = weights.shape
    arrays = (
        (pixels, np.uint8, (rows, columns, 3)),
        (starts, np.int32, (outputs,)),
        (weights, np.int32, (outputs, taps)),
        (out, np.uint8, (rows, outputs, 3) if across else (outputs, columns, 3)),
    )
    for array, dtype, shape in arrays:
        if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
            raise ValueError(f"expected contiguous {dtype.__name__} of shape {shape}")
    addresses = (array.ctypes.data for array, _, _ in arrays)
    _cpu.run(instruction_set, 1, [(RESAMPLE, *addresses, rows, columns, outputs, taps, across)])
