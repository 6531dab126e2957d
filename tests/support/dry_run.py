"""Steps on the meta device, where tensors have shapes and no values. Reading a value raises."""

from dataclasses import dataclass

import numpy as np
import torch

from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.parallel import TPGroup
from foveate.workers.executor import Chunk, ImageRows, Step
from foveate.workers.runner.model_runner import ModelRunner
from foveate.workers.sampling.metadata import worst_case

META = torch.device("meta")
_EVERYTHING = worst_case(rows=2, max_logprobs=2)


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
    tiles = {0: np.zeros((side, side, 3), np.uint8), 1: np.zeros((side, side, 3), np.float32)}
    counts = dict.fromkeys(tiles, config.rows_per_tile)
    rows = ImageRows(np.array([1, 2]), np.array([0, 1]), np.array([0, 1]))
    return [
        Step([Chunk([1] * 3000, 0, image_rows=rows)], [0], encode=tiles, item_rows=counts),
        Step([Chunk([-1], 3000), Chunk([1] * 200, 0)], [0, 1], _EVERYTHING),
        Step([Chunk([-1], 3001), Chunk([-2], 200)], [0, 1]),
    ]
