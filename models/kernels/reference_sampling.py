"""The reference for the sampler's kernels: Gumbel noise, and top-p with no sort."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_NEGLIGIBLE = -60  # a CPU is slow to take exponentials that underflow


def add_gumbel_noise(logits: Tensor, seeds: Tensor) -> Tensor:
    """Makes each row's argmax a sample. A row's noise depends on its seed alone."""
    bits = _philox(seeds[:, None], torch.arange(logits.shape[1], device=logits.device))
    uniform = ((bits >> 9).float() + 0.5) / 2**23  # exact, and never 0 or 1
    return logits - uniform.log_().neg_().log_()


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


def _philox(key: Tensor, counter: Tensor) -> Tensor:
    """The first word of Philox4x32-10 (Salmon et al., 2011). Each word is held in an int64."""
    mask = 2**32 - 1
    a = counter
    b, c, d = counter.new_zeros(3, *counter.shape)
    for step in range(10):
        low = (key + step * 0x9E3779B9) & mask
        high = ((key >> 32) + step * 0xBB67AE85) & mask
        first = a * 0xD2511F53  # a product may wrap around, which keeps its bits
        second = c * 0xCD9E8D57
        a = (second >> 32 & mask) ^ b ^ low
        b = second & mask
        c = (first >> 32 & mask) ^ d ^ high
        d = first & mask
    return a
