"""A mixture of experts in five launches: route, sort, two grouped matmuls, and the weighted sum.

No step uses atomics, so a token's result is the same in every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.datatypes import Routing
from foveate.models.kernels.gpu.launch import ceil_div, power_of_two, rows_per_program
from foveate.models.kernels.gpu.matmul import Groups

_SORT_BLOCK = 1024


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor,
    tokens: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, SIGMOID: tl.constexpr, NORMALISED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLACES: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    place = tl.arange(0, PLACES)[None, :]
    scores = tl.load(logits + token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS), 0.0)
    scores = tl.where(expert < EXPERTS, scores, -float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + expert, expert < EXPERTS, 0.0)
    # A token with NaN must still get valid expert ids, or it would corrupt the others' sort.
    ranking = tl.where(ranking > -1e30, ranking, -1e30)
    ranking = tl.where(expert < EXPERTS, ranking, -float("inf"))

    experts = tl.full((ROWS, PLACES), 0, tl.int32)
    top_scores = tl.full((ROWS, PLACES), 0.0, tl.float32)
    for k in range(ACTIVE):
        best = tl.argmax(ranking, 1)[:, None]
        weight = tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None]
        experts = tl.where(place == k, best, experts)
        top_scores = tl.where(place == k, weight, top_scores)
        ranking = tl.where(expert == best, -float("inf"), ranking)
    if NORMALISED:
        top_scores /= tl.sum(top_scores, 1)[:, None] + 1e-20
    inside = (token < tokens) & (place < ACTIVE)
    tl.store(chosen + token * ACTIVE + place, experts, inside)
    tl.store(weights + token * ACTIVE + place, top_scores * scale, inside)


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    chosen = logits.new_empty(tokens, routing.active, dtype=torch.int64)
    weights = logits.new_empty(tokens, routing.active)
    columns = power_of_two(experts)
    block_rows = rows_per_program(4 * columns)
    route_kernel[(ceil_div(tokens, block_rows),)](
        logits.contiguous(), bias, chosen, weights, tokens, float(routing.scale),
        experts, routing.active, routing.sigmoid, routing.normalised,
        block_rows, columns, power_of_two(routing.active),
    )  # fmt: skip
    return chosen, weights


@triton.jit(do_not_specialize=["choices"])
def sort_kernel(
    chosen: tl.tensor, order: tl.tensor, ends: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A counting sort. Each program places one expert's choices, after all earlier experts'."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, choices, BLOCK):
        choice = first + lane
        earlier += (tl.load(chosen + choice, choice < choices, expert) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for first in range(0, choices, BLOCK):
        choice = first + lane
        matches = (tl.load(chosen + choice, choice < choices, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(matches, 0) - 1, choice, matches != 0)
        end += tl.sum(matches, 0)
    tl.store(ends + expert, end)


def sort_by_expert(chosen: Tensor, experts: int) -> Groups:
    order = chosen.new_empty(chosen.numel(), dtype=torch.int32)
    ends = chosen.new_empty(experts)
    sort_kernel[(experts,)](chosen.contiguous(), order, ends, chosen.numel(), _SORT_BLOCK)
    return Groups(ends, order)


@triton.jit(do_not_specialize=["tokens"])
def mix_kernel(
    outputs: tl.tensor, weights: tl.tensor, residual: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, width: tl.tensor,
    ACTIVE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < width)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for k in tl.static_range(ACTIVE):
        choice = token * ACTIVE + k
        weight = tl.load(weights + choice, token < tokens, 0.0)
        total += weight * tl.load(outputs + choice * width + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * width + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * width + column, total, inside)


def mix(outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    """From [tokens * active, width] to each token's weighted sum."""
    tokens, active = weights.shape
    width = outputs.shape[1]
    out = outputs.new_empty(tokens, width)
    columns = min(power_of_two(width), 256)
    block_rows = rows_per_program(2 * columns)
    mix_kernel[(ceil_div(tokens, block_rows), ceil_div(width, columns))](
        outputs, weights.contiguous(), residual, out, tokens, width, active, block_rows, columns
    )
    return out
