"""Temperature, min-p, top-k, top-p and the draw, in vLLM's order. No row is ever sorted."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from foveate.models.kernels.reference import Kernels
from foveate.workers.sampling.metadata import SamplingMetadata
from foveate.workers.transfers import Arrays, grown

# Logits that are drawn from at once. A CPU's stay in its cache, and a GPU's fill the device.
_CPU_LOGITS_PER_BLOCK = 2**18
_GPU_ROWS_PER_BLOCK = 256
_SETTINGS = np.dtype([("seed", np.int64), ("top_k", np.int64), ("min_p", bool), ("top_p", bool)])


class RandomSampler:
    """`make_inputs` runs on the host, and `apply` must follow it."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        # By sequence index: temperature, log of min-p, and top-p.
        self._factors = torch.zeros(0, 3, dtype=torch.float32, device=kernels.device)
        self._settings = np.zeros(0, _SETTINGS)  # by sequence index, to skip what no row uses
        self._step_settings = self._settings  # by random row of this step

    def make_inputs(self, metadata: SamplingMetadata, vocab_size: int) -> Arrays:
        if not metadata.num_generated:
            return {}
        arrays = self._add_sequences(metadata, vocab_size) if metadata.added else {}
        rows = list(metadata.num_generated)
        seq_indices = np.array(list(map(metadata.seq_indices.__getitem__, rows)), np.int64)
        settings = self._settings[seq_indices]
        self._step_settings = settings
        seeds = settings["seed"] + np.array(list(metadata.num_generated.values()), np.int64)
        columns = [np.array(rows, np.int64), seq_indices, seeds, settings["top_k"]]
        return arrays | {"random_rows": np.stack(columns)}

    def apply(self, logits: Tensor, inputs: Mapping[str, Tensor], token_ids: Tensor) -> None:
        """Replaces the random rows' entries of `token_ids`."""
        if "random_rows" not in inputs:
            return
        if "new_random" in inputs:
            self._factors.index_copy_(0, inputs["new_random_indices"], inputs["new_random"])
        size = _GPU_ROWS_PER_BLOCK
        if logits.is_cpu:
            size = max(_CPU_LOGITS_PER_BLOCK // logits.shape[1], 1)
        for first in range(0, len(self._step_settings), size):
            rows, seq_indices, seeds, top_k = inputs["random_rows"][:, first : first + size]
            settings = self._step_settings[first : first + size]
            temperature, log_min_p, top_p = self._factors.index_select(0, seq_indices).unbind(1)
            scores = logits.index_select(0, rows)
            scores.sub_(scores.amax(1, keepdim=True)).div_(temperature[:, None])
            if max_top_k := int(settings["top_k"].max()):
                log_min_p = log_min_p.maximum(_kth_best(scores, top_k, max_top_k))
            if max_top_k or settings["min_p"].any():
                scores.masked_fill_(scores < log_min_p[:, None], -math.inf)
            # With Gumbel noise added, the largest score is a sample. Unlike a search of the
            # cumulative distribution, this changes with rounding only at a near tie.
            noisy = self._add_gumbel_noise(scores, seeds)
            if settings["top_p"].any():
                drawn = self._kernels.nucleus_argmax(scores, noisy, top_p)
            else:
                drawn = self._kernels.argmax(noisy)
            token_ids.index_copy_(0, rows, drawn)

    def _add_sequences(self, metadata: SamplingMetadata, vocab_size: int) -> Arrays:
        added = {n: settings.random for n, settings in metadata.added.items() if settings.random}
        if not added:
            return {}
        self._factors = grown(self._factors, (max(added) + 1, self._factors.shape[1]))
        if len(self._settings) < len(self._factors):
            self._settings = np.resize(self._settings, len(self._factors))
        factors = []
        for seq_index, (seed, temperature, min_p, top_k, top_p) in added.items():
            own_top_k = top_k if 0 < top_k < vocab_size else 0
            self._settings[seq_index] = (seed, own_top_k, min_p > 0, top_p < 1)
            factors.append((temperature, math.log(min_p) if min_p else -math.inf, top_p))
        return {
            "new_random_indices": np.array(list(added), np.int64),
            "new_random": np.array(factors, np.float32),
        }

    def _add_gumbel_noise(self, scores: Tensor, seeds: Tensor) -> Tensor:
        if scores.is_cpu:
            return add_cpu_gumbel_noise(scores, seeds)
        return self._kernels.add_gumbel_noise(scores, seeds)


def _kth_best(scores: Tensor, top_k: Tensor, max_top_k: int) -> Tensor:
    """As in transformers, all tokens that tie with it are kept. -inf where `top_k` is 0."""
    kth = scores.topk(max_top_k).values.gather(1, (top_k[:, None] - 1).clamp_(min=0))
    return kth.view(-1).masked_fill_(top_k == 0, -math.inf)


def add_cpu_gumbel_noise(scores: Tensor, seeds: Tensor) -> Tensor:
    """Uses torch's generator: the GPU's Philox is slow in torch operations.

    So a seed gives different tokens on the two devices.
    """
    uniform = torch.empty_like(scores)
    generator = torch.Generator()
    for row, seed in zip(uniform.unbind(), seeds.tolist(), strict=True):
        row.uniform_(generator=generator.manual_seed(seed))
    return torch.sub(scores, uniform.clamp_(min=1e-10).log_().neg_().log_(), out=uniform)
