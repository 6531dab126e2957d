"""Logit bias, penalties, token masks, temperature, min-p, top-k and top-p, on a whole batch.

Each has two parts. `make_inputs` builds its index arrays on the host, so that all go to the device
in one copy. The `apply_` functions then use them there, and never wait for a GPU.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.workers.sampling.metadata import Penalties, RandomSampling, SamplingMetadata
from foveate.workers.transfers import Arrays, fill_placeholders

ROWS_PER_SORT = 32  # a sort takes about twelve times its rows' memory
_CPU_CANDIDATES = 256  # nearly every top-p nucleus is smaller, and a full sort is slow

Inputs = Mapping[str, Tensor]


def make_inputs(metadata: SamplingMetadata, vocab_size: int, has_placeholders: bool) -> Arrays:
    """Token ids outside the vocabulary are dropped: on a GPU, a bad index kills the process."""
    arrays: Arrays = {}
    if metadata.logit_bias:
        biases = {
            row * vocab_size + token_id: bias
            for row, row_biases in metadata.logit_bias.items()
            for token_id, bias in row_biases.items()
            if token_id < vocab_size
        }
        arrays["bias_indices"] = np.array(list(biases), np.int64)
        arrays["biases"] = np.array(list(biases.values()), np.float32)
    if metadata.penalties:
        arrays |= _penalty_inputs(metadata.penalties, vocab_size, has_placeholders)
    if metadata.boosts:
        boosts = {
            row * vocab_size + token_id: boost.factor
            for row, boost in metadata.boosts.items()
            for token_id in boost.token_ids
            if 0 <= token_id < vocab_size
        }
        arrays["boost_indices"] = np.array(list(boosts), np.int64)
        arrays["boosts"] = np.array(list(boosts.values()), np.float32)
    if metadata.banned:
        banned = [
            row * vocab_size + token_id
            for row, token_ids in metadata.banned.items()
            for token_id in token_ids
            if 0 <= token_id < vocab_size
        ]
        arrays["banned_indices"] = np.array(banned, np.int64)
    if metadata.allowed:
        size = -(-vocab_size // 8)
        packed = bytearray().join(m[:size].ljust(size, b"\0") for m in metadata.allowed.values())
        arrays["bitmask_rows"] = np.array(list(metadata.allowed), np.int64)
        arrays["bitmasks"] = np.frombuffer(packed, np.uint8).reshape(-1, size)
    if metadata.random:
        arrays |= _random_inputs(metadata.random, vocab_size)
    return arrays


def apply_adjustments(logits: Tensor, inputs: Inputs, previous_token_ids: Tensor | None) -> None:
    """Applies, in place, the processors that also affect greedy rows."""
    flat = logits.view(-1)
    if "biases" in inputs:
        flat.index_add_(0, inputs["bias_indices"], inputs["biases"])
    if "penalties" in inputs:
        _apply_penalties(logits, inputs, previous_token_ids)
    if "boosts" in inputs:
        sizes = flat.index_select(0, inputs["boost_indices"]).abs_().nan_to_num_(posinf=0)
        flat.index_add_(0, inputs["boost_indices"], sizes * inputs["boosts"])
    if "banned_indices" in inputs:
        flat.index_fill_(0, inputs["banned_indices"], -math.inf)
    if "bitmasks" in inputs:
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = inputs["bitmasks"][:, :, None] >> shifts & 1
        refused = (bits == 0).flatten(1)[:, : logits.shape[1]]
        rows = inputs["bitmask_rows"]
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(refused, -math.inf))


def apply_temperature_and_cutoffs(logits: Tensor, inputs: Inputs, max_top_k: int) -> Tensor:
    """Returns the random rows after temperature, min-p, top-k and top-p, in vLLM's order."""
    scores = logits.index_select(0, inputs["random_rows"])
    scores.sub_(scores.amax(1, keepdim=True)).div_(inputs["temperatures"])
    cutoffs = inputs["log_min_p"]
    top_k = inputs["top_k"]
    # A CPU sorts only the top tokens, and checks that they suffice. On a GPU that forces a sync.
    candidates = max(max_top_k, _CPU_CANDIDATES) if scores.is_cpu else scores.shape[1]
    for first in range(0, len(top_k), ROWS_PER_SORT):
        rows = slice(first, min(first + ROWS_PER_SORT, len(top_k)))
        cutoffs[rows] = _apply_top_k_top_p(
            scores[rows], cutoffs[rows], top_k[rows], inputs["top_p"][rows], candidates
        )
    return scores.masked_fill_(scores < cutoffs, -math.inf)


def _penalty_inputs(
    penalties: Mapping[int, Penalties], vocab_size: int, has_placeholders: bool
) -> Arrays:
    factors = np.ones((max(penalties) + 1, 4), np.float32)
    seen: list[NDArray[np.int64]] = []
    for row, penalty in penalties.items():
        in_prompt = penalty.repetition * penalty.prompt_repetition
        factors[row] = (penalty.repetition, in_prompt, penalty.frequency, penalty.presence)
        token_ids = np.array(penalty.token_ids, np.int64)
        is_output = np.arange(len(token_ids)) >= len(token_ids) - penalty.num_generated
        is_valid = (token_ids < vocab_size) & ((token_ids >= 0) | has_placeholders)
        seen.append(np.stack([np.full_like(token_ids, row), token_ids, is_output])[:, is_valid])
    return {"penalties": factors, "seen_tokens": np.concatenate(seen, axis=1)}


def _apply_penalties(logits: Tensor, inputs: Inputs, previous_token_ids: Tensor | None) -> None:
    flat = logits.view(-1)
    rows, token_ids, is_output = inputs["seen_tokens"]
    indices = rows * logits.shape[1] + fill_placeholders(token_ids, previous_token_ids)
    # Only the entries that are read get zeroed, so a CPU touches few pages.
    totals = torch.empty_like(flat).index_fill_(0, indices, 0)
    counts = totals.index_add_(0, indices, is_output.float()).index_select(0, indices)
    all_counts = totals.index_add_(0, indices, 1.0 - is_output).index_select(0, indices)
    factors = inputs["penalties"].index_select(0, rows)
    in_output, in_prompt, frequency, presence = factors.unbind(1)
    repetition = torch.where(all_counts > counts, in_prompt, in_output)
    values = flat.index_select(0, indices)
    values = torch.where(values > 0, values / repetition, values * repetition)
    # A repeated token is written several times, always with the same value.
    flat.scatter_(0, indices, values - (frequency * counts + presence * (counts > 0)))


def _random_inputs(random: Mapping[int, RandomSampling], vocab_size: int) -> Arrays:
    """The rows with top-k or top-p come first, since only they are sorted."""
    top_k = {row: r.top_k if 0 < r.top_k < vocab_size else 0 for row, r in random.items()}
    truncated = {row: r for row, r in random.items() if top_k[row] or r.top_p < 1}
    ordered = truncated | dict(random)
    log_min_p = [math.log(r.min_p) if r.min_p else -math.inf for r in ordered.values()]
    return {
        "random_rows": np.array(list(ordered), np.int64),
        "seeds": np.array([r.seed for r in ordered.values()], np.int64),
        "temperatures": np.array([r.temperature for r in ordered.values()], np.float32)[:, None],
        "log_min_p": np.array(log_min_p, np.float32)[:, None],
        "top_k": np.array([top_k[row] for row in truncated], np.int64)[:, None],
        "top_p": np.array([r.top_p for r in truncated.values()], np.float32)[:, None],
    }


def _apply_top_k_top_p(
    scores: Tensor, cutoffs: Tensor, top_k: Tensor, top_p: Tensor, candidates: int
) -> Tensor:
    """Returns each row's lowest score to keep, as [rows, 1]. Its best is 0; top_k=0 is off.

    As in transformers, top-k keeps all tokens that tie for its last place, and top-p only as many
    as it needs. The others are masked here, in place.
    """
    vocab_size = scores.shape[1]
    is_partial = candidates < vocab_size
    ranked = (scores.topk(candidates) if is_partial else scores.sort(descending=True)).values
    kth = ranked.gather(1, (top_k - 1).clamp_(min=0)).masked_fill_(top_k == 0, -math.inf)
    cutoffs = cutoffs.maximum(kth)
    wanted = top_p * scores.exp().masked_fill_(scores < cutoffs, 0).sum(1, keepdim=True)
    last = (ranked.exp().cumsum_(1) < wanted).sum(1, keepdim=True).masked_fill_(top_p >= 1, 0)
    if is_partial and (last == candidates).any():
        return _apply_top_k_top_p(scores, cutoffs, top_k, top_p, vocab_size)
    nucleus = ranked.gather(1, last.clamp_(max=ranked.shape[1] - 1))
    nucleus.masked_fill_(top_p >= 1, -math.inf)
    ties_needed = last + 1 - (ranked > nucleus).sum(1, keepdim=True)
    is_tied = scores == nucleus
    # The lowest ids stay, as in greedy decoding.
    scores.masked_fill_(is_tied & (is_tied.cumsum(1, dtype=torch.int32) > ties_needed), -math.inf)
    return cutoffs.maximum(nucleus)
