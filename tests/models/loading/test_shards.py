"""What one rank of several keeps of a checkpoint."""

import gc

import pytest
import torch

from foveate.models.families.loader import load_model, read_model_config
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles
from foveate.models.parallel import TPGroup
from tests.support.checkpoints.recipes import NAMES


def bytes_held(root):
    """A view counts as all of the tensor that it keeps alive."""
    pending = [root]
    seen = set()
    storages = {}
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and not isinstance(item, type) and not hasattr(item, "__code__"):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.parametrize("name", NAMES)
def test_a_rank_keeps_its_shard_of_the_decoder(checkpoint_of, name):
    checkpoint = Checkpoint(checkpoint_of(name))
    config = read_model_config(checkpoint)
    kernels = Kernels(torch.device("cpu"), torch.float32)
    whole, *halves = (
        bytes_held(
            load_model(
                config, SafetensorsFiles(checkpoint.weight_paths()), kernels, tp_group
            ).decoder
        )
        for tp_group in (TPGroup(), TPGroup(0, 2), TPGroup(1, 2))
    )
    # Norms, routers, the latent's projection and a lone KV head are on every rank.
    assert whole <= sum(halves) < 1.15 * whole
    assert max(halves) < 0.62 * whole
