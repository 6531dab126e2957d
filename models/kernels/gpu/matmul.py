"""The matmuls that cuBLAS lacks: int8 weights, and grouped matmul over a stack of matrices.

Scale, bias, activation, gate and residual are applied before the result leaves the registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.gpu.launch import GpuProperties, ceil_div, power_of_two
from foveate.models.kernels.gpu.rowwise import activated
from foveate.models.kernels.reference import Activation, PackedMatrix

_BAND = 8  # tiles of rows that run side by side, and so share the weights in the L2 cache


class Groups(NamedTuple):
    """Matrix i takes the rows from ends[i - 1] to ends[i].

    With `order`, the ends index `order`. An entry n reads row n // copies, and writes row n.
    """

    ends: Tensor
    order: Tensor | None = None
    copies: int = 1


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _find_group(
    ends: tl.tensor, tile: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, its first row, and the group's end. A spare tile starts past that end."""
    number = tl.arange(0, GROUPS)
    end = tl.load(ends + number, number < groups, 0).to(tl.int32)
    start = tl.load(ends + number - 1, (number > 0) & (number < groups), 0).to(tl.int32)
    tiles = (end - start + ROWS - 1) // ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(found, start + within * ROWS, 0), 0)
    return tl.sum(tl.where(found, number, 0), 0), first, tl.sum(tl.where(found, end, 0), 0)


@triton.jit
def _scaled(
    sums: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    base: tl.tensor, column: tl.tensor, inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if scales is not None:
        sums *= tl.load(scales + base + column, inside, 0.0)
    if bias is not None:
        sums += tl.load(bias + column, inside, 0.0).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["rows", "groups", "copies"])
def matmul_kernel(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    ends: tl.tensor, order: tl.tensor, out: tl.tensor,
    rows: tl.tensor, groups: tl.tensor, copies: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if ends is None:
        group = tile * 0
        first = tile * ROWS
        end = rows
    else:
        group, first, end = _find_group(ends, tile, groups, GROUPS, ROWS)
    if first >= end:
        return
    row = first + tl.arange(0, ROWS)[:, None]
    has_row = row < end
    if order is not None:
        row = tl.load(order + row, has_row, 0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_column = column < outputs

    base = group.to(tl.int64) * outputs * (1 + GATED)  # the matrix's first row in the stack
    depth = tl.arange(0, DEPTH)
    left = x + (row // copies).to(tl.int64) * inputs + depth[None, :]
    right = weight + (base + column) * inputs + depth[:, None]
    right_up = weight + (base + outputs + column) * inputs + depth[:, None]
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    ups = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for done in range(0, inputs, DEPTH):
        a = tl.load(left + done, has_row & (depth[None, :] < inputs - done), 0.0)
        inside = has_column & (depth[:, None] < inputs - done)
        b = tl.load(right + done, inside, 0).to(a.dtype)
        sums = tl.dot(a, b, sums, input_precision="ieee")
        if GATED:
            up = tl.load(right_up + done, inside, 0).to(a.dtype)
            ups = tl.dot(a, up, ups, input_precision="ieee")

    sums = activated(_scaled(sums, scales, bias, base, column, has_column), ACTIVATION)
    if GATED:
        sums *= _scaled(ups, scales, bias, base, outputs + column, has_column)
    place = row.to(tl.int64) * outputs + column
    if residual is not None:
        sums += tl.load(residual + place, has_row & has_column, 0.0).to(tl.float32)
    tl.store(out + place, sums, has_row & has_column)


def matmul(
    gpu: GpuProperties,
    x: Tensor,
    matrix: PackedMatrix,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    groups: Groups | None = None,
) -> Tensor:
    ends, order, copies = groups or (None, None, 1)
    rows = x.shape[0] * copies
    matrices = matrix.weight.shape[0]
    if x.shape[1] != matrix.inputs:
        raise ValueError(f"expected rows of {matrix.inputs} inputs, got {tuple(x.shape)}")
    tile = _choose_tile(gpu, x.dtype, matrix, rows // matrices)
    # Each group may end in a tile that is not full.
    tiles = min(rows, rows // tile.rows + matrices) if groups else ceil_div(rows, tile.rows)
    out = x.new_empty(rows, matrix.outputs)
    band = min(tiles, _BAND)
    matmul_kernel[(band, ceil_div(matrix.outputs, tile.columns), ceil_div(tiles, band))](
        x.contiguous(), matrix.weight, matrix.scales, matrix.bias, residual, ends, order, out,
        rows, matrices, copies, matrix.inputs, matrix.outputs,
        activation, int(matrix.gated), power_of_two(matrices), tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def _choose_tile(gpu: GpuProperties, dtype: torch.dtype, matrix: PackedMatrix, rows: int) -> _Tile:
    """For `rows` rows a matrix. Each tile fits a consumer card's 99 KiB of shared memory."""
    if not gpu.has_tensor_cores(dtype):
        return _Tile(8, 32, 64, 8, 2) if rows <= 16 else _Tile(64, 64, 16, 8, 2)
    if rows <= 16:  # memory-bound: many narrow programs, each with long reads in flight
        return _Tile(16, 32, 256 // matrix.weight.element_size(), 4, 4)
    if rows <= 256:
        return _Tile(64, 64, 64, 4, 3)
    return _Tile(128, 64 if matrix.gated else 128, 64, 8, 3)
