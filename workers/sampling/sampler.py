"""Samples a token for every row of a step's logits, on a CPU or a GPU.

A row's token depends on its own logits and settings, never on the rest of the batch. On a GPU there
is one upload beside new sequences' limits, one download, and no wait between them.
"""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from foveate.models.kernels.reference import Kernels
from foveate.workers.sampling import logits_processors
from foveate.workers.sampling.metadata import (
    NO_TOKEN,
    SamplerOutput,
    SamplingMetadata,
    TokenLogprob,
)
from foveate.workers.sampling.penalties import TokenCounts
from foveate.workers.sampling.random_sampling import RandomSampler
from foveate.workers.transfers import DeviceToHostCopy, upload

_ROWS_PER_TOP_K = 32


@dataclass(frozen=True, slots=True)
class PendingSamples:
    """The sampler's result while it may still be on its way to the host."""

    token_ids: Tensor  # on the device and always valid ids, so the next step can take them
    host_copy: DeviceToHostCopy
    num_logprobs: dict[int, int]  # by row

    def wait(self) -> SamplerOutput:
        numbers = self.host_copy.wait()
        if not self.num_logprobs:
            return SamplerOutput(numbers)
        rest = iter(numbers)
        token_ids = list(map(int, islice(rest, len(self.token_ids))))
        width = (len(numbers) - len(token_ids)) // len(self.num_logprobs)
        logprobs = {
            row: _read_logprobs(token_ids[row], list(islice(rest, width)), count)
            for row, count in self.num_logprobs.items()
        }
        return SamplerOutput(token_ids, logprobs)


class Sampler:
    """Keeps each sequence's settings and token counts from step to step.

    After an error, the sequences of that step must be added again.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._counts = TokenCounts(kernels.device)
        self._random = RandomSampler(kernels)
        self._limits = logits_processors.KeptLimits(kernels.device)
        self._num_logprobs: dict[int, int] = {}  # by sequence index

    @torch.inference_mode()
    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> PendingSamples:
        """`logits` is float32 [rows, vocabulary], and is overwritten."""
        logits = logits.contiguous()
        vocab_size = logits.shape[1]
        self._add_sequences(metadata)
        num_logprobs = metadata.by_row(self._num_logprobs)
        arrays = logits_processors.make_inputs(metadata, vocab_size)
        arrays |= self._limits.make_inputs(metadata, vocab_size)
        arrays |= self._counts.make_inputs(metadata, vocab_size)
        arrays |= self._random.make_inputs(metadata, vocab_size)
        if num_logprobs:
            arrays["logprob_rows"] = np.array(list(num_logprobs), np.int64)
        inputs = upload(arrays, logits.device) if arrays else {}

        # As in vLLM, logprobs are the model's own, before any penalty or temperature.
        if num_logprobs:
            logprobs = logits.index_select(0, inputs["logprob_rows"]).log_softmax(-1)
        self._limits.apply_biases(logits, inputs)
        logits_processors.apply_biases(logits, inputs)
        self._counts.apply(logits, inputs)
        logits_processors.apply_boosts_and_masks(logits, inputs)
        self._limits.apply_masks(logits, inputs)
        token_ids = self._kernels.argmax(logits)
        best = logits.gather(1, token_ids[:, None]).view(-1)
        self._random.apply(logits, inputs, token_ids)

        results = token_ids.where(best.abs_() < math.inf, NO_TOKEN)  # NaN compares as False
        if num_logprobs:
            count = min(max(num_logprobs.values()), vocab_size)
            sampled = token_ids.index_select(0, inputs["logprob_rows"])
            table = _logprob_table(logprobs, sampled, count)
            results = torch.cat([results.double(), table.flatten()])
        return PendingSamples(token_ids, DeviceToHostCopy(results), num_logprobs)

    def _add_sequences(self, metadata: SamplingMetadata) -> None:
        for seq_index, settings in metadata.added.items():
            self._num_logprobs.pop(seq_index, None)
            if settings.num_logprobs is not None:
                self._num_logprobs[seq_index] = settings.num_logprobs


def score_tokens(logits: Tensor, token_ids: Tensor, count: int) -> PendingSamples:
    """The logprobs of given tokens, one for each row, as if they had been sampled."""
    table = _logprob_table(logits.log_softmax(-1), token_ids, min(count, logits.shape[1]))
    results = torch.cat([token_ids.double(), table.flatten()])
    counts = dict.fromkeys(range(len(token_ids)), count)
    return PendingSamples(token_ids, DeviceToHostCopy(results), counts)


def _logprob_table(logprobs: Tensor, token_ids: Tensor, count: int) -> Tensor:
    """Each row has the sampled token's logprob and rank, then the top logprobs, then their ids.

    It is float64, which holds the ids exactly, so that one copy brings everything to the host.
    """
    sampled = logprobs.gather(1, token_ids[:, None])
    parts = logprobs.split(_ROWS_PER_TOP_K)  # so that their copies stay small
    top_ids = torch.cat([_top_ids(part, count) for part in parts])
    rank = (logprobs > sampled).sum(1, keepdim=True) + 1
    columns = [sampled, rank, logprobs.gather(1, top_ids), top_ids]
    return torch.cat([column.double() for column in columns], dim=1)


def _top_ids(logprobs: Tensor, count: int) -> Tensor:
    """The `count` most likely tokens, in any order. A tie for the last place takes the lowest ids.

    `topk` alone breaks ties by `count`, which depends on the other rows of the batch.
    """
    top = logprobs.topk(count)
    if not count:
        return top.indices
    last = top.values[:, -1:]
    lowest_first = -torch.arange(logprobs.shape[1], dtype=torch.float32, device=logprobs.device)
    priority = lowest_first.where(logprobs == last, -math.inf).masked_fill_(logprobs > last, 1)
    return priority.topk(count).indices


def _read_logprobs(token_id: int, table_row: list[float], count: int) -> list[TokenLogprob]:
    """Of equally likely tokens, the sampled one ranks first, and then the lowest id."""
    logprob, rank, *top = table_row
    half = len(top) // 2
    found = dict(zip(map(int, top[half:]), top[:half], strict=True)) | {token_id: logprob}
    best = sorted(found, key=lambda id_: (-found[id_], id_ != token_id, id_))[:count]
    others = [
        TokenLogprob(id_, found[id_], place) for place, id_ in enumerate(best, 1) if id_ != token_id
    ]
    return [TokenLogprob(token_id, logprob, int(rank)), *others]
