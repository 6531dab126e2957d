"""Computes the logprobs of prompt tokens, a few rows of logits at a time."""

from itertools import accumulate

import numpy as np
from torch import Tensor

from foveate.models.layers.decoder import Decoder
from foveate.workers.executor import Step
from foveate.workers.sampling.sampler import PendingSamples, score_tokens
from foveate.workers.transfers import Arrays

_MAX_ROWS = 32  # the logits of a whole chunk would take gigabytes


def target_inputs(step: Step) -> Arrays:
    """The index in the step of each token that precedes a target, and the targets' ids."""
    starts = list(accumulate((len(chunk.token_ids) for chunk in step.chunks), initial=0))
    targets = step.prompt_targets
    rows = [starts[one.chunk] + np.arange(len(one.token_ids)) for one in targets]
    return {
        "rows": np.concatenate(rows),
        "token_ids": np.concatenate([np.array(one.token_ids, np.int64) for one in targets]),
    }


def score_prompts(
    decoder: Decoder, step: Step, hidden: Tensor, token_ids: Tensor
) -> tuple[Tensor, list[PendingSamples]]:
    """`hidden` has the rows of `target_inputs`, then the sampled rows, which are returned.

    Every rank must call this. Only rank 0 gets logprobs.
    """
    lora = decoder.lora
    sampled_slots = lora.sampled_slots.clone() if lora else None
    pending = []
    start = 0
    for targets in step.prompt_targets:
        if lora:
            lora.sampled_slots.fill_(step.chunks[targets.chunk].lora_slot)
        end = start + len(targets.token_ids)
        for first in range(start, end, _MAX_ROWS):
            rows = slice(first, min(first + _MAX_ROWS, end))
            if (logits := decoder.logits(hidden[rows])) is not None:
                pending.append(score_tokens(logits, token_ids[rows], targets.num_logprobs))
        start = end
    if lora and sampled_slots is not None:
        lora.sampled_slots.copy_(sampled_slots)
    return hidden[start:], pending
