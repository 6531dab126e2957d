"""Samples a token for every row of a step's logits, on a CPU or a GPU.

A row's token depends on its own logits and settings, never on the rest of the batch. On a GPU there
is one upload, one download, and no wait between them.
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
from foveate.workers.transfers import DeviceToHostCopy, upload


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


def sample(
    logits: Tensor,
    metadata: SamplingMetadata,
    kernels: Kernels,
    previous_token_ids: Tensor | None = None,
) -> PendingSamples:
    """`logits` is float32 [rows, vocabulary], and is overwritten.

    `previous_token_ids` are the previous step's samples, if `metadata` has placeholders for them.
    """
    logits = logits.contiguous()
    vocab_size = logits.shape[1]
    arrays = logits_processors.make_inputs(metadata, vocab_size, previous_token_ids is not None)
    if metadata.num_logprobs:
        arrays["logprob_rows"] = np.array(list(metadata.num_logprobs), np.int64)
    inputs = upload(arrays, logits.device) if arrays else {}

    # As in vLLM, logprobs are the model's own, before any penalty or temperature.
    if metadata.num_logprobs:
        logprobs = logits.index_select(0, inputs["logprob_rows"]).log_softmax(-1)
    logits_processors.apply_adjustments(logits, inputs, previous_token_ids)
    if metadata.random:
        max_top_k = int(arrays["top_k"].max(initial=0))
        scores = logits_processors.apply_temperature_and_cutoffs(logits, inputs, max_top_k)
        # With Gumbel noise added, the largest score is a sample. Unlike a search of the cumulative
        # distribution, this changes with rounding only at a near tie.
        add_noise = _add_cpu_gumbel_noise if logits.is_cpu else kernels.add_gumbel_noise
        logits.index_copy_(0, inputs["random_rows"], add_noise(scores, inputs["seeds"]))
    token_ids = kernels.argmax(logits)

    best = logits.gather(1, token_ids[:, None]).view(-1)
    results = token_ids.where(best.abs_() < math.inf, NO_TOKEN)  # NaN compares as False
    if metadata.num_logprobs:
        count = min(max(metadata.num_logprobs.values()), vocab_size)
        table = _logprob_table(logprobs, token_ids.index_select(0, inputs["logprob_rows"]), count)
        results = torch.cat([results.double(), table.flatten()])
    return PendingSamples(token_ids, DeviceToHostCopy(results), metadata.num_logprobs)


def _add_cpu_gumbel_noise(scores: Tensor, seeds: Tensor) -> Tensor:
    """Uses torch's generator: the GPU's Philox is slow in torch operations.

    So a seed gives different tokens on the two devices.
    """
    for row, seed in zip(scores, seeds.tolist(), strict=True):
        uniform = torch.rand(len(row), generator=torch.Generator().manual_seed(seed))
        row.sub_(uniform.clamp_(min=1e-10).log_().neg_().log_())
    return scores


def _logprob_table(logprobs: Tensor, token_ids: Tensor, count: int) -> Tensor:
    """Each row has the sampled token's logprob and rank, then the top logprobs, then their ids.

    It is float64, which holds the ids exactly, so that one copy brings everything to the host.
    """
    sampled = logprobs.gather(1, token_ids[:, None])
    parts = logprobs.split(logits_processors.ROWS_PER_SORT)  # the memory plan counts that many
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
