"""Top-p sampling with no sort. The method is that of the reference, with its loop on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.gpu.launch import power_of_two

_COLUMNS = 4096


@triton.jit
def _is_ahead(
    scores: tl.tensor, columns: tl.tensor, score: tl.tensor, token: tl.tensor
) -> tl.tensor:
    return (scores > score) | ((scores == score) & (columns < token))


@triton.jit
def _mass_ahead(
    scores: tl.tensor, score: tl.tensor, token: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    mass = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        own = tl.load(scores + columns, columns < width, other=float("-inf"))
        mass += tl.where(_is_ahead(own, columns, score, token), tl.exp(own), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _best_ahead(
    scores: tl.tensor,
    noisy: tl.tensor,
    score: tl.tensor,
    token: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """0 if no token qualifies, as in a row of NaN."""
    best = tl.full([COLUMNS], float("-inf"), tl.float32)
    best_columns = tl.zeros([COLUMNS], tl.int32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        own = tl.load(scores + columns, columns < width, other=float("-inf"))
        value = tl.load(noisy + columns, columns < width, other=float("-inf"))
        is_better = _is_ahead(own, columns, score, token) & (value > best)
        best = tl.where(is_better, value, best)
        best_columns = tl.where(is_better, columns, best_columns)
    return tl.min(tl.where(best == tl.max(best, 0), best_columns, width), 0)


@triton.jit
def nucleus_kernel(
    scores: tl.tensor,
    noisy: tl.tensor,
    top_p: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * width
    noisy += row * width
    share = tl.load(top_p + row)
    score = tl.full([], float("-inf"), tl.float32)
    token = tl.full([], 0, tl.int32)
    wanted = share * _mass_ahead(scores, score, token, width, COLUMNS)
    is_outside = token == 0
    # Each round moves to a token that is strictly ahead, so the loop ends.
    while is_outside:
        token = _best_ahead(scores, noisy, score, token, width, COLUMNS)
        score = tl.load(scores + token)
        mass = _mass_ahead(scores, score, token, width, COLUMNS)
        is_outside = (share < 1) & (mass >= wanted) & (mass > 0)
    tl.store(out + row, token.to(tl.int64))


def nucleus_argmax(scores: Tensor, noisy: Tensor, top_p: Tensor) -> Tensor:
    rows, width = scores.shape
    out = scores.new_empty(rows, dtype=torch.int64)
    nucleus_kernel[(rows,)](
        scores.contiguous(),
        noisy.contiguous(),
        top_p.contiguous(),
        out,
        width,
        min(power_of_two(width), _COLUMNS),
        num_warps=16,
    )
    return out
