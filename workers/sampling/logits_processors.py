"""Logit bias, boosts and token masks, on a whole batch.

`make_inputs` builds their index arrays on the host, so that all go to the device in one copy. The
`apply_` functions then use them there, and never wait for a GPU. Token ids outside the vocabulary
are dropped: on a GPU, a bad index kills the process.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.workers.sampling.metadata import SamplingMetadata
from foveate.workers.transfers import Arrays, upload

Inputs = Mapping[str, Tensor]


class KeptLimits:
    """Each sequence's `logit_bias` and allowed tokens, which go to the device once.

    `make_inputs` runs on the host, and the `apply_` methods must follow it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By sequence index.
        self._biases: dict[int, Inputs] = {}
        self._bitmasks: dict[int, Tensor] = {}
        # By row of this step.
        self._step_biases: dict[int, Inputs] = {}
        self._step_bitmasks: dict[int, Tensor] = {}

    def make_inputs(self, metadata: SamplingMetadata, vocab_size: int) -> Arrays:
        self._add_sequences(metadata, vocab_size)
        self._step_biases = metadata.by_row(self._biases)
        masks = metadata.by_row(self._bitmasks).items()
        self._step_bitmasks = {row: mask for row, mask in masks if row not in metadata.allowed}
        arrays: Arrays = {}
        if self._step_biases:
            counts = [own["biases"].shape[0] for own in self._step_biases.values()]
            arrays["kept_bias_offsets"] = np.array(list(self._step_biases), np.int64) * vocab_size
            arrays["kept_bias_counts"] = np.array(counts, np.int64)
        if self._step_bitmasks:
            arrays["kept_bitmask_rows"] = np.array(list(self._step_bitmasks), np.int64)
        return arrays

    def apply_biases(self, logits: Tensor, inputs: Inputs) -> None:
        if not self._step_biases:
            return
        token_ids, biases = (
            torch.cat([own[name] for own in self._step_biases.values()])
            for name in ("bias_indices", "biases")
        )
        offsets = inputs["kept_bias_offsets"].repeat_interleave(
            inputs["kept_bias_counts"],
            output_size=len(biases),  # or torch would wait for the counts
        )
        logits.view(-1).index_add_(0, token_ids.add_(offsets), biases)

    def apply_masks(self, logits: Tensor, inputs: Inputs) -> None:
        if self._step_bitmasks:
            bitmasks = torch.cat(list(self._step_bitmasks.values()))
            _apply_bitmasks(logits, inputs["kept_bitmask_rows"], bitmasks)

    def _add_sequences(self, metadata: SamplingMetadata, vocab_size: int) -> None:
        for seq_index, settings in metadata.added.items():
            self._biases.pop(seq_index, None)
            self._bitmasks.pop(seq_index, None)
            if biases := _bias_inputs({0: settings.logit_bias or {}}, vocab_size):
                self._biases[seq_index] = upload(biases, self._device)
            if settings.allowed:
                bitmask = {"bitmask": _packed([settings.allowed], vocab_size)}
                self._bitmasks[seq_index] = upload(bitmask, self._device)["bitmask"]


def make_inputs(metadata: SamplingMetadata, vocab_size: int) -> Arrays:
    """For the limits that change from token to token."""
    arrays = _bias_inputs(metadata.logit_bias, vocab_size)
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
        arrays["bitmask_rows"] = np.array(list(metadata.allowed), np.int64)
        arrays["bitmasks"] = _packed(metadata.allowed.values(), vocab_size)
    return arrays


def _bias_inputs(by_row: Mapping[int, Mapping[int, float]], vocab_size: int) -> Arrays:
    biases = {
        row * vocab_size + token_id: bias
        for row, own in by_row.items()
        for token_id, bias in own.items()
        if token_id < vocab_size
    }
    if not biases:
        return {}
    return {
        "bias_indices": np.array(list(biases), np.int64),
        "biases": np.array(list(biases.values()), np.float32),
    }


def _packed(bitmasks: Iterable[bytes], vocab_size: int) -> NDArray[np.uint8]:
    size = -(-vocab_size // 8)
    packed = bytearray().join(mask[:size].ljust(size, b"\0") for mask in bitmasks)
    return np.frombuffer(packed, np.uint8).reshape(-1, size)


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
        _apply_bitmasks(logits, inputs["bitmask_rows"], inputs["bitmasks"])


def _apply_bitmasks(logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = bitmasks[:, :, None] >> shifts & 1
    refused = (bits == 0).flatten(1)[:, : logits.shape[1]]
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(refused, -math.inf))
