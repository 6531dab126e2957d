"""Steps on the meta device, where tensors have shapes and no values. Reading a value raises."""

from dataclasses import dataclass

import numpy as np
import torch

from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.parallel import TPGroup
from foveate.workers.executor import Chunk, ImageRows, Step
from foveate.workers.runner.model_runner import ModelRunner
from foveate.workers.sampling.metadata import Boost, Penalties, RandomSampling, SamplingMetadata

META = torch.device("meta")
_EVERYTHING = SamplingMetadata(
    logit_bias={0: {3: 1}},
    penalties={0: Penalties([5, 6, -1], 1, repetition=1.2, frequency=0, presence=0)},
    boosts={0: Boost(frozenset([2]), 0.5)},
    banned={0: [4]},
    allowed={0: b"\xff\x0f"},
    random={0: RandomSampling(seed=0, temperature=1, min_p=0.1, top_k=9, top_p=0.9)},
    num_logprobs={0: 2},
)


@dataclass(frozen=True, slots=True)
class _AnyWeights(Weights):
    files_device: str = "cpu"

    def stored(self, name, *shape):
        return torch.zeros((), dtype=torch.bfloat16, device=self.files_device).expand(shape)


def meta_runner(config, kernels, quantization=None, files_device="cpu"):
    """Checkpoint tensors are on the CPU. Use files_device='meta' for a real-size model."""
    tp_group = TPGroup()
    options = {"quantization": quantization, "files_device": files_device}
    model = config.build(_AnyWeights(SafetensorsFiles([]), kernels, tp_group, **options))
    return ModelRunner(model, kernels, tp_group, blocks=1000, block_size=16)


def typical_steps(config):
    """Images and a long prompt; decode beside a short prefill; and decode alone."""
    side = config.tower.tile_size
    blocks = list(range(200))
    tiles = {0: np.zeros((side, side, 3), np.uint8), 1: np.zeros((side, side, 3), np.float32)}
    counts = dict.fromkeys(tiles, config.rows_per_tile)
    rows = ImageRows(np.array([1, 2]), np.array([0, 1]), np.array([0, 1]))
    return [
        Step([Chunk([1] * 3000, 0, blocks, image_rows=rows)], [0], encode=tiles, item_rows=counts),
        Step([Chunk([-1], 3000, blocks), Chunk([1] * 200, 0, blocks)], [0, 1], _EVERYTHING),
        Step([Chunk([-1], 3001, blocks), Chunk([-2], 200, blocks)], [0, 1]),
    ]
