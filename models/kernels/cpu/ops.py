"""Python bindings of the C++ kernels: float32 arithmetic on weights in their stored dtype.

The extension takes raw addresses, so every tensor's dtype and shape is checked here first.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foveate.models.kernels import _cpu
from foveate.models.kernels.cpu.memory import Arena, TensorPool
from foveate.models.kernels.cpu.replay import CpuReplayer, Recording
from foveate.models.kernels.quantized import QuantizedWeight
from foveate.models.kernels.reference import (
    Activation,
    HeadNorm,
    Kernels,
    LayerCache,
    PackedMatrix,
    PagedBatch,
)

# The numbers that csrc/module.cpp and ops.h use.
_LINEAR, _NORM, _ROTARY, _ATTENTION, _RESAMPLE, _PACKED_ROTARY = range(6)
_WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4}
_MIN_POOLED_ROWS = 128
# Given contiguous tensors, these touch values only through `_call`, so the replay check skips their
# bodies. A kernel that is not listed prevents replay.
_REPLAYABLE = (
    "linear",
    "layer_norm",
    "rotate_and_cache",
    "paged_attention",
    "rotate_packed",
    "packed_attention",
)


def instruction_sets() -> list[str]:
    """The instruction sets that this processor supports, best first."""
    return [name for name, _, _ in _cpu.instruction_sets()]


class CpuKernels(Kernels):
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        index = instruction_sets().index(instruction_set) if instruction_set else 0
        self.name, self._lanes, self._panel = _cpu.instruction_sets()[index]
        self._run = functools.partial(_cpu.run, index, threads)
        self._weights = Arena()
        self._pool: TensorPool | None = None
        self._recording: Recording | None = None

    @contextmanager
    def reusing_memory(self) -> Iterator[None]:
        self._pool = TensorPool()
        try:
            yield
        finally:
            self._pool = None

    def replayer(self, function: Callable[..., Tensor], kept_rows: int = 0) -> CpuReplayer:
        return CpuReplayer(function, self._recording_into, self._run, kept_rows)

    @contextmanager
    def _recording_into(self, recording: Recording) -> Iterator[None]:
        """Wraps the kernels only while recording, so that other steps pay nothing for the check."""
        self._recording = recording
        for name in _REPLAYABLE:
            setattr(self, name, functools.partial(recording.call_kernel, getattr(self, name)))
        try:
            yield
        finally:
            self._recording = None
            for name in _REPLAYABLE:
                delattr(self, name)

    def _call(self, *call: float) -> None:
        self._run([call])
        if self._recording:
            self._recording.calls.append(call)

    def _empty(self, *shape: int) -> Tensor:
        if self._recording:
            return self._recording.pool.empty(shape)
        if self._pool and shape[0] >= _MIN_POOLED_ROWS:
            return self._pool.empty(shape)
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def pack(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, gated: bool = False
    ) -> PackedMatrix:
        rows, inputs = weight.shape[-2:]
        scheme = None
        scales = None
        if isinstance(weight, QuantizedWeight):
            scheme = weight.scheme
            scales = weight.scales
            weight = weight.values
        if weight.dtype not in _WEIGHT_TYPES:
            weight = weight.float()
        panels = self._split_into_panels(weight.reshape(-1, rows, inputs), gated)
        # [matrices, panels, inputs, pairs of vectors, 2, lanes]
        ordered = panels.unflatten(2, (-1, 2, self._lanes)).movedim(-1, 2)
        if weight.dtype == torch.bfloat16:
            ordered = ordered.transpose(-1, -2)
        packed = self._weights.copy(ordered).flatten(3)
        if bias is not None:
            bias = self._split_into_panels(bias.float().view(1, rows, 1), gated).flatten().clone()
        if scales is not None:
            scales = self._split_into_panels(scales.reshape(-1, rows, 1), gated).flatten(1).clone()
        outputs = rows // 2 if gated else rows
        return PackedMatrix(packed, bias, inputs, outputs, gated, scheme, scales)

    def _split_into_panels(self, stack: Tensor, gated: bool) -> Tensor:
        """[matrices, rows, inputs] to [matrices, panels, panel width, inputs], padded with 0."""
        parts = stack.unflatten(1, (2 if gated else 1, -1))
        width = self._panel // parts.shape[1]
        if padding := -parts.shape[2] % width:
            parts = functional.pad(parts, (0, 0, 0, padding))
        return torch.unflatten(parts, 2, (-1, width)).transpose(1, 2).flatten(2, 3)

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
        groups, panels, _, panel = matrix.weight.shape
        if panel != self._panel:
            raise ValueError(f"this matrix was not packed for {self.name}")
        out = self._empty(rows, matrix.outputs)
        self._call(
            _LINEAR,
            _address(x, (rows, matrix.inputs)),
            _address(matrix.weight, (groups, panels, matrix.inputs, panel), matrix.weight.dtype),
            0 if matrix.scales is None else _address(matrix.scales, (groups, panels * panel)),
            0 if matrix.bias is None else _address(matrix.bias, (panels * panel,)),
            0 if residual is None else _address(residual, (rows, matrix.outputs)),
            out.data_ptr(),
            0 if group_ends is None else _address(group_ends, (groups,), torch.int64),
            groups, rows, matrix.inputs, panels, matrix.outputs,
            _WEIGHT_TYPES[matrix.weight.dtype], _ACTIVATIONS[activation], matrix.gated,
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
            _NORM,
            _address(x, (rows, width)),
            _address(weight, (width,)),
            0 if bias is None else _address(bias, (width,)),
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
        queries = self._empty(tokens, heads, size)
        self._call(
            _ROTARY,
            _address(qkv, (tokens, (heads + 2 * kv_heads) * size)),
            _address(cos, (tokens, size // 2)),
            _address(sin, (tokens, size // 2)),
            _address(slots, (tokens,), torch.int64),
            queries.data_ptr(), _address(cache.keys, pages), _address(cache.values, pages),
            _address(norm.query, (size,)) if norm else 0,
            _address(norm.key, (size,)) if norm else 0,
            tokens, heads, kv_heads, size, blocks, block_size, norm.eps if norm else 0.0,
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
            _ATTENTION, _address(queries, (tokens, heads, size)), heads * size,
            *_paged(cache.keys, (blocks, kv_heads, block_size, size)),
            *_paged(cache.values, (blocks, kv_heads, block_size, value_size)),
            out.data_ptr(),
            _address(batch.query_starts, (sequences + 1,), torch.int64),
            _address(batch.lengths, (sequences,), torch.int64),
            _address(batch.block_tables, (sequences, table_width), torch.int64),
            _address(batch.key_ends, (tokens,), torch.int64),
            sequences, table_width, tokens, heads, kv_heads, blocks, block_size, window or 0, scale,
        )  # fmt: skip
        return out

    def rotate_packed(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        patches, half = cos.shape
        heads = qkv.shape[1] // (6 * half)
        self._call(
            _PACKED_ROTARY,
            _address(qkv, (patches, 6 * heads * half)),
            _address(cos, (patches, half)),
            _address(sin, (patches, half)),
            patches, heads, 2 * half,
        )  # fmt: skip
        return qkv

    def packed_attention(self, qkv: Tensor, lengths: Sequence[int], heads: int) -> Tensor:
        patches = qkv.shape[0]
        size = qkv.shape[1] // (3 * heads)
        page = (1, heads, patches, size)  # all keys are one page, and so are all values
        queries = _address(qkv, (patches, 3 * heads * size))
        _, keys, values = qkv.view(1, patches, 3, heads, size).permute(2, 0, 3, 1, 4)
        counts = torch.tensor(lengths, dtype=torch.int64)
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int64)
        if self._recording:
            self._recording.kept_alive += [counts, starts]
        out = self._empty(patches, heads * size)
        self._call(
            _ATTENTION, queries, qkv.shape[1], *_paged(keys, page), *_paged(values, page),
            out.data_ptr(), starts.data_ptr(), counts.data_ptr(), 0, 0,
            len(lengths), 0, patches, heads, heads, 1, patches, 0, size**-0.5,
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
    _cpu.run(instruction_set, 1, [(_RESAMPLE, *addresses, rows, columns, outputs, taps, across)])


def _address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape == shape and tensor.dtype is dtype and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise _mismatch(tensor, shape, dtype)


def _paged(pages: Tensor, shape: tuple[int, int, int, int]) -> tuple[int, ...]:
    block, head, token, element = pages.stride()
    if pages.shape == shape and pages.dtype is torch.float32 and element == 1 and pages.is_cpu:
        return pages.data_ptr(), block, head, token, shape[3]
    raise _mismatch(pages, shape, torch.float32)


def _mismatch(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> ValueError:
    return ValueError(
        f"expected a contiguous {dtype} tensor of shape {tuple(shape)} on the CPU, got "
        f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
    )
