"""Runs the largest step on a GPU before the KV cache is sized, and measures its memory."""

import numpy as np
import torch

from foveate.models.errors import ModelError
from foveate.models.families.base import CapturableModel, Model
from foveate.models.kernels.reference import Kernels
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions
from foveate.workers.executor import ImageRows, OutOfMemory, Step
from foveate.workers.memory.estimate import StepSize
from foveate.workers.runner.model_runner import ModelRunner
from foveate.workers.runner.padding import blank
from foveate.workers.sampling.metadata import worst_case


def measure_largest_step(
    model: Model, kernels: Kernels, tp_group: TPGroup, options: EngineOptions, size: StepSize
) -> int:
    """Returns the bytes that torch reserved for it. Call on every rank.

    It also makes NCCL, cuBLAS and the kernels take the memory that they keep outside torch.
    """
    device = kernels.device
    size = StepSize(*tp_group.minimum(size, device))
    step = _largest_step(model, options, size, tp_group.size)
    runner = ModelRunner(model, kernels, tp_group, blocks=0, block_size=options.kv_block_size)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    try:
        runner.launch(step)
        runner.collect()
        return torch.cuda.max_memory_reserved(device) - before
    except OutOfMemory as error:
        raise ModelError(
            f"A step of {size.tokens} tokens and {size.tiles} tiles does not fit on the GPU beside "
            f"the weights ({error}). Lower max_num_batched_tokens or max_num_batched_tiles, or "
            "free some of the GPU's memory."
        ) from None
    finally:
        runner.close()


def _largest_step(model: Model, options: EngineOptions, size: StepSize, ranks: int) -> Step:
    """As many tiles, tokens and sampled rows as a step may have. All tokens use the spare block."""
    rows = min(options.max_sampled_rows, size.tokens)
    prompt = blank(size.tokens - rows + 1)
    sampling = worst_case(rows, options.max_logprobs)
    step = Step([prompt] + [blank(1)] * (rows - 1), list(range(rows)), sampling)
    if not isinstance(model, CapturableModel):  # its items are unknown, so the estimate stands
        return step
    side = model.config.tower.tile_size
    per_tile = model.config.rows_per_tile
    # The tower's memory is linear in its patches, so tiles can stand for one large item.
    own = max(size.tiles, size.item_tiles)
    tiles = max(own, size.tiles * ranks)
    step.encode.update(dict.fromkeys(range(own), np.zeros((side, side, 3), np.uint8)))
    step.item_rows.update(dict.fromkeys(range(tiles), per_tile))
    offsets = np.arange(min(len(prompt.token_ids), tiles * per_tile))
    prompt.image_rows = ImageRows(offsets, offsets // per_tile, offsets % per_tile)
    return step
