"""Top-p sampling with no sort, in plain torch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_NEGLIGIBLE = -60  # a CPU is slow to take exponentials that underflow


def nucleus_argmax(
    scores: Tensor, noisy: Tensor, top_p: Tensor, argmax: Callable[[Tensor], Tensor]
) -> Tensor:
    """See `Kernels.nucleus_argmax`.

    A token is in the nucleus if the tokens ahead of it have less than `top_p` of the probability.
    If the best token is not, then no token behind it is, and the search goes on among those ahead.
    With Gumbel noise that takes 1 - ln(top_p) rounds on average.
    """
    weights = scores.clamp(min=_NEGLIGIBLE).exp_()
    wanted = (top_p * weights.sum(1)).masked_fill_(top_p >= 1, math.inf)
    ids = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    rows = torch.arange(len(scores), device=scores.device)
    token_ids = argmax(noisy)
    best = token_ids[:, None]
    while True:
        score = scores.gather(1, best)
        is_ahead = (scores == score).logical_and_(ids < best.int()).logical_or_(scores > score)
        mass = (weights * is_ahead).sum(1)
        outside = ((mass >= wanted) & (mass > 0)).nonzero().view(-1)
        if not len(outside):
            return token_ids
        rows, scores, weights, wanted, noisy, is_ahead = (
            x.index_select(0, outside) for x in (rows, scores, weights, wanted, noisy, is_ahead)
        )
        noisy = noisy.where(is_ahead, -math.inf)
        best = argmax(noisy)[:, None]
        token_ids.index_copy_(0, rows, best.view(-1))
