"""The matmuls that cuBLAS lacks: quantized weights, and grouped matmul over a stack of matrices.

Scale, bias, activation, gate and residual are applied before the result leaves the registers.

A product with too few tiles to fill the GPU is split along its inputs (split-K). A second kernel
adds the parts in order, so there are no atomics, and every run gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.datatypes import Activation, PackedMatrix
from foveate.models.kernels.fp8 import FP8, takes_fp8_inputs
from foveate.models.kernels.gpu.fp8 import quantize_rows, readable, widened
from foveate.models.kernels.gpu.launch import GpuProperties, ceil_div, power_of_two
from foveate.models.kernels.gpu.rowwise import activate, activated

_BAND = 8  # tiles of rows that run side by side, and so share the weights in the L2 cache
_MAX_SPLITS = 8
_MIN_SPLIT_INPUTS = 512
_WHOLE_ROW = 2**30  # as a group size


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
    waves: int = 0  # the product is split until it has this many programs for each SM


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
def _offset_float(values: tl.tensor) -> tl.tensor:
    """2**23 + values, in float32. The conversion instruction could not keep up with the memory."""
    return (values.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _add_product(
    sums: tl.tensor, a: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    line: tl.tensor, has_line: tl.tensor, step: tl.tensor, inputs: tl.tensor, stored: tl.tensor,
    SCALED_INPUTS: tl.constexpr, RUN: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds one step of DEPTH inputs. `line` is the weight's rows, [COLUMNS, 1].

    If SCALED_INPUTS is set, that many inputs share a scale. RUN divides both it and DEPTH.
    """
    if zeros is None:
        place = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        b = tl.load(weight + line * stored + place, has_line & (place < stored), 0.0)
    else:
        place = step * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(weight + line * stored + place, has_line & (place < stored), 0)
        b = _offset_float(tl.interleave(pairs & 15, pairs >> 4))
    if SCALED_INPUTS:
        first = step * DEPTH + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        entry = line * ((inputs + SCALED_INPUTS - 1) // SCALED_INPUTS) + first // SCALED_INPUTS
        inside = has_line & (first < inputs)
        scale = tl.load(scales + entry, inside, 0.0).to(tl.float32)
        if a.dtype == tl.float8e4nv:  # DEPTH is then RUN
            sums += tl.dot(a, tl.trans(b)) * tl.reshape(scale, (1, COLUMNS))
        else:
            runs = tl.reshape(widened(b, tl.float32), (COLUMNS, DEPTH // RUN, RUN))
            if zeros is not None:
                runs -= _offset_float(tl.load(zeros + entry, inside, 0))[:, :, None]
            scaled = tl.reshape(runs * scale[:, :, None], (COLUMNS, DEPTH)).to(a.dtype)
            sums = tl.dot(a, tl.trans(scaled), sums, input_precision="ieee")
    else:
        sums = tl.dot(a, tl.trans(widened(b, a.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit
def _scaled(
    sums: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    base: tl.tensor, column: tl.tensor, inside: tl.tensor, SCALED_INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if scales is not None and not SCALED_INPUTS:
        sums *= tl.load(scales + base + column, inside, 0.0)
    if bias is not None:
        sums += tl.load(bias + column, inside, 0.0).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["rows", "groups", "copies", "splits", "steps"])
def matmul_kernel(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    bias: tl.tensor, residual: tl.tensor, ends: tl.tensor, order: tl.tensor, out: tl.tensor,
    rows: tl.tensor, groups: tl.tensor, copies: tl.tensor, splits: tl.tensor, steps: tl.tensor,
    inputs: tl.tensor, stored: tl.tensor, outputs: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, GROUPS: tl.constexpr,
    SCALED_INPUTS: tl.constexpr, RUN: tl.constexpr,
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
    source = (row // copies).to(tl.int64)
    split = tl.program_id(1) % splits
    columns = tl.program_id(1) // splits * COLUMNS + tl.arange(0, COLUMNS)

    base = group.to(tl.int64) * outputs * (1 + GATED)  # the matrix's first row in the stack
    line = base + columns[:, None]
    has_line = columns[:, None] < outputs
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    ups = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(
        split * steps, tl.minimum((split + 1) * steps, (inputs + DEPTH - 1) // DEPTH)
    ):
        depth = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + source * inputs + depth, has_row & (depth < inputs), 0.0)
        sums = _add_product(
            sums, a, weight, scales, zeros, line, has_line, step, inputs, stored,
            SCALED_INPUTS, RUN, COLUMNS, DEPTH,
        )  # fmt: skip
        if GATED:
            ups = _add_product(
                ups, a, weight, scales, zeros, line + outputs, has_line, step, inputs, stored,
                SCALED_INPUTS, RUN, COLUMNS, DEPTH,
            )  # fmt: skip

    if x_scales is not None:
        x_scale = tl.load(x_scales + source, has_row, 0.0)
        sums *= x_scale
        ups *= x_scale
    column = columns[None, :]
    has_column = column < outputs
    sums = _scaled(sums, scales, bias, base, column, has_column, SCALED_INPUTS)
    sums = activated(sums, ACTIVATION)
    if GATED:
        sums *= _scaled(ups, scales, bias, base, outputs + column, has_column, SCALED_INPUTS)
    place = (split * rows + row).to(tl.int64) * outputs + column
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
    matrices, lines, stored = matrix.weight.shape
    if x.shape[1] != matrix.inputs:
        raise ValueError(f"expected rows of {matrix.inputs} inputs, got {tuple(x.shape)}")
    dtype = x.dtype
    x = x.contiguous()
    x_scales = None
    if gpu.has_fp8 and takes_fp8_inputs(matrix.scheme):
        x, x_scales = quantize_rows(x)

    tile = _choose_tile(gpu, x.dtype, matrix, rows // matrices)
    scaled_inputs = _scaled_inputs(matrix)
    run = min(tile.depth, scaled_inputs & -scaled_inputs)
    depth = run if scaled_inputs and x_scales is not None else tile.depth
    # Each group may end in a tile that is not full.
    tiles = min(rows, rows // tile.rows + matrices) if groups else ceil_div(rows, tile.rows)
    wanted = tile.waves * gpu.processors // (tiles * ceil_div(lines, tile.columns))
    splits = 1 if groups else max(1, min(wanted, matrix.inputs // _MIN_SPLIT_INPUTS, _MAX_SPLITS))

    def launch(
        out: Tensor, bias: Tensor | None, activation: Activation | None, residual: Tensor | None
    ) -> Tensor:
        outputs = out.shape[-1]
        band = min(tiles, _BAND)
        matmul_kernel[(band, ceil_div(outputs, tile.columns) * splits, ceil_div(tiles, band))](
            x, x_scales, readable(gpu, matrix.weight), matrix.scales, matrix.zeros,
            bias, residual, ends, order, out,
            rows, matrices, copies, splits, ceil_div(matrix.inputs, depth * splits),
            matrix.inputs, stored, outputs,
            activation, int(outputs < lines), power_of_two(matrices), scaled_inputs, run,
            tile.rows, tile.columns, depth, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    out = x.new_empty(rows, matrix.outputs, dtype=dtype)
    if splits == 1:
        return launch(out, matrix.bias, activation, residual)
    parts = launch(x.new_empty(splits, rows, lines, dtype=torch.float32), None, None, None)
    return activate(parts, activation, matrix.gated, residual, matrix.bias, out)


def _scaled_inputs(matrix: PackedMatrix) -> int:
    """The inputs that share a scale, or 0 if the scale can wait until the sums are complete."""
    if matrix.scheme is None:
        return 0
    return matrix.scheme.group_size or (0 if matrix.zeros is None else _WHOLE_ROW)


def _choose_tile(gpu: GpuProperties, dtype: torch.dtype, matrix: PackedMatrix, rows: int) -> _Tile:
    """For `rows` rows a matrix. Each default fits a consumer card's 99 KiB of shared memory."""
    size = "16" if rows <= 16 else "256" if rows <= 256 else "more"
    depth = 128 if dtype == FP8 else 64
    if not gpu.has_tensor_cores(dtype):
        tile = _Tile(8, 32, 64, 8, 2, 2) if size == "16" else _Tile(64, 64, 16, 8, 2)
    elif size == "16":  # memory-bound: many narrow programs, each with long reads in flight
        tile = _Tile(16, 32, 256 // matrix.weight.element_size(), 4, 4, 4)
    elif size == "256":
        tile = _Tile(64, 64, depth, 4, 3, 2)
    else:
        tile = _Tile(128, 64 if matrix.gated else 128, depth, 8, 3)
    weights = matrix.scheme.weights if matrix.scheme else "float"
    return gpu.tile(
        f"matmul inputs={dtype} weights={weights} grouped={bool(_scaled_inputs(matrix))} "
        f"gated={matrix.gated} stack={len(matrix.weight) > 1} rows={size}",
        tile,
    )
