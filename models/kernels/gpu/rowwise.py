"""Norms, activations and the sampler's noise: one pass over memory each."""

import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.datatypes import Activation
from foveate.models.kernels.gpu.launch import ceil_div, power_of_two, rows_per_program

_NOISE_COLUMNS = 1024


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, stride: tl.tensor, width: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    values *= tl.load(weight + column, column < width).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, column < width).to(tl.float32)
    tl.store(out + row * width + column, values, inside)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Layer norm with a bias, and RMS norm without."""
    rows, width = x.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    out = x.new_empty(rows, width)
    columns = power_of_two(width)
    block_rows = rows_per_program(columns)
    norm_kernel[(ceil_div(rows, block_rows),)](
        x, weight, bias, out, rows, x.stride(0), width, eps, block_rows, columns, num_warps=8
    )
    return out


@triton.jit
def activated(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        x = x / (1 + tl.exp(-x))
    elif NAME == "quick_gelu":
        x = x / (1 + tl.exp(-1.702 * x))
    elif NAME == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    else:
        tl.static_assert(NAME is None, "unknown activation")
    return x


@triton.jit
def _summed(
    x: tl.tensor, bias: tl.tensor, column: tl.tensor, inside: tl.tensor,
    splits: tl.tensor, split_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    values = tl.load(x + column, inside, 0.0).to(tl.float32)
    if splits is not None:
        for split in range(1, splits):
            values += tl.load(x + split * split_stride + column, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + tl.broadcast_to(column, inside.shape), inside, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["rows", "splits"])
def activation_kernel(
    x: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    rows: tl.tensor, width: tl.tensor, splits: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    source = x + row * width * (1 + GATED)
    split_stride = rows.to(tl.int64) * width * (1 + GATED)
    values = activated(_summed(source, bias, column, inside, splits, split_stride), ACTIVATION)
    if GATED:
        values *= _summed(source, bias, width + column, inside, splits, split_stride)
    if residual is not None:
        values += tl.load(residual + row * width + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, values, inside)


def activate(
    product: Tensor,
    activation: Activation | None,
    gated: bool,
    residual: Tensor | None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Applies the bias, activation, gate and residual to a matmul's output. May overwrite it.

    A product of [splits, rows, width] is summed first.
    """
    rows = product.shape[-2]
    width = product.shape[-1] // (1 + gated)
    splits = len(product) if product.ndim == 3 else None
    if out is None:
        out = product.new_empty(rows, width) if gated else product
    columns = min(power_of_two(width), 1024)
    block_rows = rows_per_program(columns * (4 if splits else 1))  # a split product has few rows
    activation_kernel[(ceil_div(rows, block_rows), ceil_div(width, columns))](
        product, bias, residual, out, rows, width, splits,
        activation, int(gated), block_rows, columns, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit
def gumbel_kernel(
    logits: tl.tensor, seeds: tl.tensor, out: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    bits = tl.randint(tl.load(seeds + row), column).to(tl.uint32, bitcast=True)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
    scores = tl.load(logits + row * width + column, column < width)
    tl.store(out + row * width + column, scores - tl.log(-tl.log(uniform)), column < width)


def add_gumbel_noise(logits: Tensor, seeds: Tensor) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(rows, width)
    gumbel_kernel[(rows, ceil_div(width, _NOISE_COLUMNS))](
        logits.contiguous(), seeds, out, width, _NOISE_COLUMNS
    )
    return out
