"""Counts what the host launches in a step, on the meta device, at the real models' depths.

Capture runs there too, which shows that no graph needs a tensor's values on the host.
"""

from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveate.models.families.loader import read_model_config
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles
from foveate.models.parallel import TPGroup
from foveate.workers.executor import BlockUpdate, Chunk, ImageRows, Step
from foveate.workers.runner import model_runner, tower_runner
from foveate.workers.runner.cuda_graphs import Graphs
from foveate.workers.runner.model_runner import ModelRunner
from foveate.workers.sampling import sampler
from tests.support.checkpoints.built import BUILDERS
from tests.support.checkpoints.recipes import CARRIED
from tests.support.dry_run import META, _AnyWeights
from tests.support.gpu import gpu_kernels, needs_triton

pytestmark = needs_triton
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "_unsafe_view")


class Launches(TorchDispatchMode):
    """Counts copies, kernels, collectives and replays. It is also the graphs' capturer."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        is_view = func.is_view and isinstance(result, list | tuple)
        if func.is_view and not is_view:  # `to`, `reshape` and `contiguous` may copy
            is_view = result.untyped_storage() is args[0].untyped_storage()
        if not is_view and name not in _ALLOCATIONS:
            self.counts[name] += 1
        return result

    def launcher(self, _grid):
        return lambda *_, **__: self.counts.update(["triton"])

    def warm_up(self, work):
        work()

    def record(self, _work):
        return lambda: self.counts.update(["graph"])

    def of(self, runner, step):
        self.counts = Counter()
        with self, mock.patch.object(sampler, "DeviceToHostCopy"):
            runner.launch(step)
        return self.counts


@dataclass(frozen=True)
class CountedRank(TPGroup):
    launches: Launches = None

    def all_reduce(self, x):
        self.launches.counts["collective"] += self.size > 1
        return x

    def gather_columns(self, x, total):
        self.launches.counts["collective"] += self.size > 1
        return x.new_empty(len(x), total)

    def minimum(self, values, device):
        return list(map(int, values))


@pytest.fixture
def launches():
    from triton.runtime.jit import KernelInterface

    launches = Launches()
    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda _, grid: launches.launcher(grid)),
        mock.patch.object(Graphs, "_check"),  # it reads values
        mock.patch.object(model_runner, "token_sizes", lambda most: [most]),
        mock.patch.object(model_runner, "decode_sizes", lambda most: [most]),
        mock.patch.object(tower_runner, "tile_sizes", lambda most: [most]),
    ):
        yield launches


def deep_config(folder):
    config = read_model_config(Checkpoint(folder))
    decoder = replace(config.decoder, attention=config.decoder.attention[:1] * 32)
    return replace(config, decoder=decoder, tower=replace(config.tower, layers=24), tower_blocks=24)


def step_with_images(config, ranks):
    """Phi-3's largest image, or eight whole images of different shapes, beside a decoding row."""
    if config.tower.rope:
        cell = config.cell_size
        items = [np.zeros((cell * (3 + n), cell * 11, 3), np.uint8) for n in range(8)]
        counts = [(3 + n) * 11 for n in range(8)]
    else:
        shape = (config.tower.tile_size, config.tower.tile_size, 3)
        items = [np.zeros(shape, np.float32 if n == 8 else np.uint8) for n in range(17)]
        counts = [config.rows_per_tile] * 17
    slots = np.arange(len(items))
    prompt = Chunk([1] * 900, 0, image_rows=ImageRows(slots, slots, slots * 0), seq_index=2)
    return Step(
        [Chunk([-1], 5, seq_index=1), prompt],
        [0, 1],
        encode=dict(enumerate(items)),
        item_rows=dict(enumerate(counts)),
        block_updates=[BlockUpdate(2, 0, 0, range(1, 60))],
    ).for_rank(0, ranks)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("phi35_vision", 2),
        ("qwen3_vl", 1),
        pytest.param("phi35_vision", 1, marks=pytest.mark.slow),
        pytest.param("qwen2_5_vl", 2, marks=pytest.mark.slow),
        pytest.param("deepseek_vl2_small", 1, marks=pytest.mark.slow),
    ],
)
def test_images_take_under_100_launches_and_decode_one_graph(launches, built, name, ranks):
    config = deep_config(built(name).folder if name in BUILDERS else CARRIED / name / "checkpoint")
    kernels = gpu_kernels(torch.bfloat16, processors=108, device=META)
    tp_group = CountedRank(0, ranks, launches)
    model = config.build(_AnyWeights(SafetensorsFiles([]), kernels, tp_group))
    runner = ModelRunner(model, kernels, tp_group, blocks=100, block_size=16)
    runner._last_token_ids = torch.zeros(1, dtype=torch.int64, device=META)
    images = step_with_images(config, ranks)
    with mock.patch.object(model, "run_tower", wraps=model.run_tower) as tower:
        eager = launches.of(runner, images)
    assert tower.call_count == 1  # whatever the pixels' types
    assert eager.total() > 500

    runner.capture_graphs(4, 4096, launches, max_tokens=1024, max_tiles=20)
    with_images = launches.of(runner, images)
    assert with_images["graph"] == 2 and with_images.total() < 100, with_images

    chunks = [Chunk([7], 6, seq_index=1), Chunk([8], 900, seq_index=2)]
    decode = launches.of(runner, Step(chunks, [0, 1], sampling=None))
    # The rest uploads the inputs, and copies them to the graph's buffers.
    assert decode["graph"] == 1 and decode.total() <= 7, decode
    assert not (decode["triton"] or decode["collective"])
