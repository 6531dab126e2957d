"""From logits to tokens. A row's token depends on its own logits and draw, never on the batch."""

import math

import numpy as np
import torch
from torch import Tensor

from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.sampling.batch_sampler import Samples
from foveate.workers.step import (
    NO_FINITE_SCORE,
    NO_TOKEN,
    SampledToken,
    SamplingMetadata,
    bare_token,
    fussy,
)

_FIRST_CANDIDATES = 256  # nearly every nucleus is smaller, and sorting a vocabulary is slow


def sample(logits: Tensor, draws: list[SamplingMetadata], kernels: Kernels) -> list[SampledToken]:
    """`logits` is float32 [draws, vocabulary], and is overwritten."""
    if logits.is_cpu:
        return _sample_by_row(logits, draws, kernels)
    with current_device(logits.device):
        results = Samples(logits, draws, kernels).wait()
    if any(result.token_id == NO_TOKEN for result in results):
        raise FloatingPointError(NO_FINITE_SCORE)
    return results


def _sample_by_row(
    logits: Tensor, draws: list[SamplingMetadata], kernels: Kernels
) -> list[SampledToken]:
    """On a CPU reading a value back is free, and spares most rows a sort."""
    shaped = fussy(draws)
    # Logprobs are the model's own, before any penalty or temperature, as in vLLM.
    raw = {r: logits[r].log_softmax(-1) for r, d in shaped.items() if d.params.logprobs is not None}
    for row, draw in shaped.items():
        if draw.history or draw.banned or draw.allowed or draw.params.logit_bias:
            _adjust(logits[row], draw)
        if draw.params.temperature:
            _perturb(logits[row], draw)
    chosen = kernels.argmax(logits)
    if not all(map(math.isfinite, logits.gather(1, chosen[:, None])[:, 0].tolist())):
        raise FloatingPointError(NO_FINITE_SCORE)
    results = list(map(bare_token, chosen.tolist()))
    for row, logprobs in raw.items():
        token_id = results[row].token_id
        results[row] = SampledToken(token_id, _logprobs(logprobs, token_id, draws[row]))
    return results


def _adjust(logits: Tensor, draw: SamplingMetadata) -> None:
    params, device = draw.params, logits.device
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if draw.history:
        history = torch.tensor(draw.history, device=device)
        seen, penalty = logits[history], params.repetition_penalty
        logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
        tokens, counts = history[len(history) - draw.generated :].unique(return_counts=True)
        logits[tokens] -= params.frequency_penalty * counts + params.presence_penalty
    if draw.banned:
        logits[list(draw.banned)] = -math.inf
    if draw.allowed:
        packed = np.frombuffer(draw.allowed, np.uint8)
        allowed = np.unpackbits(packed, count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(device), -math.inf)


def _perturb(logits: Tensor, draw: SamplingMetadata) -> None:
    """Adds Gumbel noise, after which the largest entry is a sample.

    Unlike a search of the cumulative sum, this changes with rounding only at a near tie.
    """
    logits.sub_(logits.max()).div_(draw.params.temperature)
    logits.masked_fill_(logits < _lowest_kept(logits, draw.params), -math.inf)
    generator = torch.Generator(logits.device).manual_seed(draw.seed + draw.generated)
    uniform = torch.rand(len(logits), generator=generator, device=logits.device)
    logits.sub_(uniform.clamp_(min=1e-10).log_().neg_().log_())


def _lowest_kept(logits: Tensor, params: SamplingParams) -> float:
    """The cut-off after min_p, top_k and top_p, in vLLM's order. The largest logit is 0."""
    lowest = math.log(params.min_p) if params.min_p else -math.inf
    if 0 < params.top_k < len(logits):
        lowest = max(lowest, logits.topk(params.top_k).values[-1].item())
    if params.top_p < 1:
        wanted = params.top_p * logits.exp().masked_fill_(logits < lowest, 0).sum()
        best = logits.topk(min(_FIRST_CANDIDATES, len(logits))).values
        if best.exp().sum() < wanted:
            best = logits.sort(descending=True).values
        last = min(int((best.exp().cumsum(0) < wanted).sum()), len(best) - 1)
        lowest = max(lowest, best[last].item())
    return lowest


def _logprobs(
    logprobs: Tensor, token_id: int, draw: SamplingMetadata
) -> list[tuple[int, float, int]]:
    own = logprobs[token_id]
    best = logprobs.topk(min(draw.params.logprobs or 0, len(logprobs)))
    ranked = enumerate(zip(best.indices.tolist(), best.values.tolist(), strict=True), 1)
    others = [(token, value, rank) for rank, (token, value) in ranked if token != token_id]
    return [(token_id, own.item(), int((logprobs > own).sum()) + 1), *others]
