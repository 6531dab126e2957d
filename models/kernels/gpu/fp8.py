"""FP8 (e4m3) inside the kernels, on any card.

Triton has the type only from sm_89 on. Earlier cards get the same bytes as uint8.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels import fp8
from foveate.models.kernels.gpu.launch import (
    GpuProperties,
    ceil_div,
    power_of_two,
    rows_per_program,
)

_INVERSE_LARGEST = tl.constexpr(1 / fp8.LARGEST)
_SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)


def readable(gpu: GpuProperties, x: Tensor) -> Tensor:
    """`x` as a kernel on this card can load it, for `widened`."""
    return x if gpu.has_fp8 else fp8.as_bytes(x)


@triton.jit
def widened(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts exactly. uint8 stands for FP8."""
    if x.dtype == tl.uint8:
        # The exponent and the mantissa go to float16's places, whose exponent bias is 8 more.
        bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4001
        half = bits.to(tl.int16).to(tl.float16, bitcast=True)
        result = (half * 256).to(dtype)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def narrowed(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """`x`, to be stored at `pointer`. For uint8 that is the nearest FP8, saturated at 448."""
    if pointer.dtype.element_ty == tl.uint8:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
        normal = (size - (120 << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20  # ties go to even
        # Below 2**-6 the steps are 2**-9, which is the last place of 2**14 in float32.
        subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        result = (tl.where(size < 121 << 23, subnormal, normal) | bits >> 24 & 0x80).to(tl.uint8)
    else:
        result = x
    return result


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, COLUMNS)[None, :]
    # Compared as integers, among which NaN is the largest. So a row with NaN has a scale of NaN.
    largest = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for first in range(0, width, COLUMNS):
        column = first + lane
        values = tl.load(x + row * width + column, (row < rows) & (column < width), 0.0)
        largest = tl.maximum(largest, values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    scale = tl.max(largest, 1)[:, None].to(tl.float32, bitcast=True) * _INVERSE_LARGEST
    scale = tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)
    tl.store(scales + row, scale, row < rows)
    inverse = tl.div_rn(tl.full((ROWS, 1), 1.0, tl.float32), scale)
    for first in range(0, width, COLUMNS):
        column = first + lane
        inside = (row < rows) & (column < width)
        values = tl.load(x + row * width + column, inside, 0.0)
        tl.store(out + row * width + column, narrowed(values.to(tl.float32) * inverse, out), inside)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous [rows, width] in FP8, and each row's scale."""
    rows, width = x.shape
    out = x.new_empty(rows, width, dtype=torch.uint8)
    scales = x.new_empty(rows, dtype=torch.float32)
    columns = min(power_of_two(width), 4096)
    block_rows = rows_per_program(columns)
    quantize_kernel[(ceil_div(rows, block_rows),)](
        x, out, scales, rows, width, block_rows, columns, num_warps=8
    )
    return out.view(fp8.FP8), scales
