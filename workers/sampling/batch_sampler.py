"""The sampler for a GPU: all rows at once, with one upload, one download and no wait between.

It keeps the rules of `sampler.py`. Its noise is other noise, so a seed gives other tokens here.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.models.kernels.reference import Kernels
from foveate.workers.runner.step_inputs import Indices, with_carried
from foveate.workers.step import NO_TOKEN, SampledToken, SamplingMetadata, bare_token, fussy
from foveate.workers.transfers import Download, upload

_ROWS_A_SORT = 32  # a sort takes about twelve times its rows' memory

Sent = Mapping[str, Tensor]


class Samples:
    """Starts the choice of a token for each row of `logits`, which it overwrites.

    `carried` are the tokens of the step before, which a draw's history may end with.
    """

    def __init__(
        self,
        logits: Tensor,
        draws: Sequence[SamplingMetadata],
        kernels: Kernels,
        carried: Tensor | None = None,
    ) -> None:
        logits, vocabulary = logits.contiguous(), logits.shape[1]
        self._count, shaped = len(draws), fussy(draws)
        asked = ((row, draw.params.logprobs) for row, draw in shaped.items())
        self._wanted = {row: wanted for row, wanted in asked if wanted is not None}
        self._best = min(max(self._wanted.values(), default=0), vocabulary)
        arrays = _adjustments(shaped, len(draws), vocabulary, carried is not None)
        arrays |= _shaping(shaped, vocabulary)
        if reported := list(self._wanted):
            arrays["reported"] = np.array(reported, np.int64)
        sent = upload(arrays, logits.device) if arrays else {}

        raw = logits.index_select(0, sent["reported"]).log_softmax(-1) if reported else None
        _adjust(logits, sent, carried)
        if "sampled" in sent:
            noisy = kernels.add_gumbel_noise(_kept(logits, sent), sent["seeds"])
            logits.index_copy_(0, sent["sampled"], noisy)
        self.tokens = kernels.argmax(logits)  # real ids, so the next step can take them unseen
        is_finite = logits.gather(1, self.tokens[:, None])[:, 0].isfinite()
        results = self.tokens.masked_fill(~is_finite, NO_TOKEN)
        if raw is not None:
            own = raw.gather(1, self.tokens.index_select(0, sent["reported"])[:, None])
            columns = [own, (raw > own).sum(1, keepdim=True) + 1, *raw.topk(self._best)]
            table = torch.cat([column.double() for column in columns], dim=1)  # exact for ids too
            results = torch.cat([results.double(), table.flatten()])
        self._download = Download(results)

    def wait(self) -> list[SampledToken]:
        numbers = iter(self._download.wait())
        results = list(map(bare_token, map(int, islice(numbers, self._count))))
        for row, wanted in self._wanted.items():
            token = results[row].token_id
            own, own_rank, *best = islice(numbers, 2 + 2 * self._best)
            pairs = zip(map(int, best[self._best :]), best[:wanted], strict=False)
            others = [(n, value, rank) for rank, (n, value) in enumerate(pairs, 1) if n != token]
            results[row] = SampledToken(token, [(token, own, int(own_rank)), *others])
        return results


def _adjustments(
    draws: Mapping[int, SamplingMetadata], rows: int, vocabulary: int, carries: bool
) -> Indices:
    """Biases, penalties, bans and masks, for the rows that have any."""
    arrays: Indices = {}
    biases = {
        row * vocabulary + token: bias
        for row, draw in draws.items()
        for token, bias in (draw.params.logit_bias or {}).items()
        if token < vocabulary  # on a GPU, a wild index would end the process
    }
    if biases:
        arrays["biased"] = np.array(list(biases), np.int64)
        arrays["biases"] = np.array(list(biases.values()), np.float32)
    if histories := [_history(r, d, vocabulary, carries) for r, d in draws.items() if d.history]:
        arrays["history"] = np.concatenate(histories, axis=1)
        fields = ("repetition_penalty", "frequency_penalty", "presence_penalty")
        arrays["penalties"] = np.ones((rows, len(fields)), np.float32)
        penalties = [[getattr(draw.params, field) for field in fields] for draw in draws.values()]
        arrays["penalties"][list(draws)] = penalties
    banned = [r * vocabulary + n for r, d in draws.items() for n in d.banned if n < vocabulary]
    if banned:
        arrays["banned"] = np.array(banned, np.int64)
    if masks := {row: draw.allowed for row, draw in draws.items() if draw.allowed}:
        size = -(-vocabulary // 8)
        packed = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        arrays["masked"] = np.array(list(masks), np.int64)
        arrays["masks"] = np.frombuffer(packed, np.uint8).reshape(len(masks), size)
    return arrays


def _history(row: int, draw: SamplingMetadata, vocabulary: int, carries: bool) -> NDArray[np.int64]:
    """[3, tokens]: the row, the token, and whether the answer has it."""
    tokens = np.array(draw.history, np.int64)
    answered = np.arange(len(tokens)) >= len(tokens) - draw.generated
    is_real = (tokens < vocabulary) & ((tokens >= 0) | carries)
    return np.stack([np.full_like(tokens, row), tokens, answered])[:, is_real]


def _shaping(draws: Mapping[int, SamplingMetadata], vocabulary: int) -> Indices:
    """For the rows that are sampled. Those that need a sort come first."""
    params = {row: draw.params for row, draw in draws.items() if draw.params.temperature}
    if not params:
        return {}
    top_k = {row: p.top_k if 0 < p.top_k < vocabulary else vocabulary for row, p in params.items()}
    cut = {row: p for row, p in params.items() if top_k[row] < vocabulary or p.top_p < 1}
    params = cut | params
    floors = [math.log(p.min_p) if p.min_p else -math.inf for p in params.values()]
    return {
        "sampled": np.array(list(params), np.int64),
        "seeds": np.array([draws[row].seed + draws[row].generated for row in params], np.int64),
        "temperatures": np.array([p.temperature for p in params.values()], np.float32),
        "floors": np.array(floors, np.float32),
        "top_k": np.array([top_k[row] for row in cut], np.int64),
        "top_p": np.array([p.top_p for p in cut.values()], np.float32),
    }


def _adjust(logits: Tensor, sent: Sent, carried: Tensor | None) -> None:
    flat, vocabulary = logits.view(-1), logits.shape[1]
    if "biased" in sent:
        flat.index_add_(0, sent["biased"], sent["biases"])
    if "history" in sent:
        rows, tokens, answered = sent["history"]
        places = rows * vocabulary + (tokens if carried is None else with_carried(tokens, carried))
        tallies = torch.zeros_like(flat).index_add_(0, places, answered.float())
        seen, counts = flat.index_select(0, places), tallies.index_select(0, places)
        repetition, frequency, presence = sent["penalties"].index_select(0, rows).unbind(1)
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        # A token that recurs is written several times, with one value.
        flat.scatter_(0, places, seen - (frequency * counts + presence * (counts > 0)))
    if "banned" in sent:
        flat.index_fill_(0, sent["banned"], -math.inf)
    if "masked" in sent:
        bits = sent["masks"][:, :, None] >> torch.arange(8, dtype=torch.uint8, device=flat.device)
        refused = (bits & 1 == 0).flatten(1)[:, :vocabulary]
        rows = sent["masked"]
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(refused, -math.inf))


def _kept(logits: Tensor, sent: Sent) -> Tensor:
    """The sampled rows after temperature, min_p, top_k and top_p, in vLLM's order."""
    scores, floors = logits.index_select(0, sent["sampled"]), sent["floors"][:, None]
    scores.sub_(scores.amax(1, keepdim=True)).div_(sent["temperatures"][:, None])
    for first in range(0, len(sent["top_k"]), _ROWS_A_SORT):
        rows = slice(first, min(first + _ROWS_A_SORT, len(sent["top_k"])))
        ranked, top_p = scores[rows].sort(descending=True).values, sent["top_p"][rows, None]
        floor = floors[rows].maximum(ranked.gather(1, sent["top_k"][rows, None] - 1))
        mass = ranked.exp().masked_fill_(ranked < floor, 0).cumsum_(1)
        last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        floors[rows] = floor.maximum(ranked.gather(1, last).masked_fill_(top_p >= 1, -math.inf))
    return scores.masked_fill_(scores < floors, -math.inf)
