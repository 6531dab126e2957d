"""Logit bias, boosts and token masks, on a whole batch.

`make_inputs` builds their index arrays on the host, so that all go to the device in one copy. The
`apply_` functions then use them there, and never wait for a GPU. Token ids outside the vocabulary
are dropped: on a GPU, a bad index kills the process.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.workers.sampling.metadata import SamplingMetadata
from foveate.workers.transfers import Arrays

Inputs = Mapping[str, Tensor]


class Bias(NamedTuple):
    token_ids: NDArray[np.int64]
    values: NDArray[np.float32]


def make_bias(biases: Mapping[int, float], vocab_size: int) -> Bias:
    valid = {token_id: bias for token_id, bias in biases.items() if token_id < vocab_size}
    return Bias(np.array(list(valid), np.int64), np.array(list(valid.values()), np.float32))


def make_inputs(
    metadata: SamplingMetadata,
    kept_biases: Mapping[int, Bias],
    kept_bitmasks: Mapping[int, bytes],
    vocab_size: int,
) -> Arrays:
    """The kept settings are those of the step's sequences, by row."""
    arrays: Arrays = {}
    if kept_biases or metadata.logit_bias:
        biases = list(kept_biases.items())
        biases += ((row, make_bias(own, vocab_size)) for row, own in metadata.logit_bias.items())
        arrays["bias_indices"] = np.concatenate([b.token_ids + r * vocab_size for r, b in biases])
        arrays["biases"] = np.concatenate([bias.values for _, bias in biases])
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
    if bitmasks := {**kept_bitmasks, **metadata.allowed}:
        size = -(-vocab_size // 8)
        packed = bytearray().join(mask[:size].ljust(size, b"\0") for mask in bitmasks.values())
        arrays["bitmask_rows"] = np.array(list(bitmasks), np.int64)
        arrays["bitmasks"] = np.frombuffer(packed, np.uint8).reshape(-1, size)
    return arrays


def apply_biases(logits: Tensor, inputs: Inputs) -> None:
    if "biases" in inputs:
        logits.view(-1).index_add_(0, inputs["bias_indices"], inputs["biases"])


def apply_boosts_and_masks(logits: Tensor, inputs: Inputs) -> None:
    if "boosts" in inputs:
        flat = logits.view(-1)
        sizes = flat.index_select(0, inputs["boost_indices"]).abs_().nan_to_num_(posinf=0)
        flat.index_add_(0, inputs["boost_indices"], sizes * inputs["boosts"])
    if "banned_indices" in inputs:
        logits.view(-1).index_fill_(0, inputs["banned_indices"], -math.inf)
    if "bitmasks" in inputs:
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = inputs["bitmasks"][:, :, None] >> shifts & 1
        refused = (bits == 0).flatten(1)[:, : logits.shape[1]]
        rows = inputs["bitmask_rows"]
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(refused, -math.inf))
