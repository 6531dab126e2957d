"""Steps on the meta device, where tensors have shapes and no values. Reading one back raises."""

from dataclasses import dataclass

import numpy as np
import torch

from foveate import SamplingParams
from foveate.models.loading.weights import Weights
from foveate.models.parallel import TPGroup
from foveate.workers.runner.model_runner import ModelRunner
from foveate.workers.step import Chunk, ImageRows, SamplingMetadata, Step

META = torch.device("meta")
_EVERYTHING = SamplingParams(
    top_k=9, top_p=0.9, min_p=0.1, repetition_penalty=1.2, logit_bias={3: 1}, logprobs=2
)


class _NoTensors:
    shapes = {}  # noqa: RUF012


@dataclass(frozen=True, slots=True)
class _AnyWeights(Weights):
    files_device: str = "cpu"

    def stored(self, name, *shape):
        return torch.zeros((), dtype=torch.bfloat16, device=self.files_device).expand(shape)


def meta_runner(config, kernels, quantization=None, files_device="cpu"):
    """A file's tensors are on the CPU. A real-size model's had better be on the meta device."""
    tp_group, options = TPGroup(), {"quantization": quantization, "files_device": files_device}
    model = config.build(_AnyWeights(_NoTensors(), kernels, tp_group, **options))
    return ModelRunner(model, kernels, tp_group, blocks=1000, block_size=16)


def typical_steps(config):
    """Images and a long prompt; decode beside a short prefill; and decode alone."""
    side, blocks = config.tower.tile_size, list(range(200))
    tiles = {0: np.zeros((side, side, 3), np.uint8), 1: np.zeros((side, side, 3), np.float32)}
    rows = ImageRows(np.array([1, 2]), np.array([0, 1]), np.array([0, 1]))
    plain = SamplingMetadata(SamplingParams(temperature=0), 0, 0)
    fussy = SamplingMetadata(_EVERYTHING, 0, 1, history=[5, 6, -1], banned=[4], allowed=b"\xff\x0f")
    return [
        Step([Chunk([1] * 3000, 0, blocks, rows, draw=plain)], encode=tiles),
        Step([Chunk([-1], 3000, blocks, draw=fussy), Chunk([1] * 200, 0, blocks, draw=plain)]),
        Step([Chunk([-1], 3001, blocks, draw=plain), Chunk([-2], 200, blocks, draw=plain)]),
    ]
