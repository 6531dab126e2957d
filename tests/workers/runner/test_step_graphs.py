"""Prefill, tower and decode graphs together, with replays that run eagerly."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from foveate.models.families.loader import load_model, read_model_config
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles
from foveate.models.parallel import TPGroup
from foveate.workers import loading
from foveate.workers.config.speculative import VERIFY_ROWS
from foveate.workers.drafts.policy import policy_for
from foveate.workers.engine import builder
from foveate.workers.executor import BlockUpdate, Chunk, ImageRows, Step
from foveate.workers.runner import model_runner, padding, tower_runner
from foveate.workers.runner.cuda_graphs import Graphs
from foveate.workers.runner.model_runner import ModelRunner
from tests.support.answers import check_together, check_with_drafts
from tests.support.checkpoints.built import BUILDERS
from tests.support.checkpoints.lora import check_interleaved
from tests.support.checkpoints.recipes import CARRIED, NAMES, load_cases
from tests.support.gpu import EagerCapturer, gpu_llm, needs_triton, overlapping_llm, runner_of

CPU = torch.device("cpu")
QUICK = ("phi35_vision", "qwen2_5_vl", "qwen3_vl")


def reference_kernels(*_):
    """The C++ attention refuses the empty sequences that pad a prefill step."""
    return Kernels(CPU, torch.float32, capturable=True)


@contextmanager
def llm_with_graphs(folder, capturer=None, rows=4, **options):
    options |= {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 200}
    changes = {"select_kernels": reference_kernels, "check_kernels": mock.DEFAULT}
    with mock.patch.multiple(loading, **changes):
        llm = overlapping_llm(folder, max_num_batched_tiles=2, **options)
    with (
        llm,
        mock.patch.object(model_runner, "token_sizes", lambda most: [16, most]),
        mock.patch.object(tower_runner, "tile_sizes", lambda most: [1, most]),
    ):
        length = llm._engine.max_model_len
        runner_of(llm).capture_graphs(rows, length, capturer or EagerCapturer(), 200, 3)
        yield llm


def kinds_of(runner):
    return {"prefill": runner.prefill_graphs, "tower": runner.tower.graphs, "decode": runner.graphs}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in (*NAMES, *BUILDERS)],
)
def test_every_step_is_a_replay_and_gives_the_reference_answers(checkpoint_of, built, name):
    if name in BUILDERS:
        folder, cases = built(name).folder, built(name).expected
    else:
        folder, cases = checkpoint_of(name), load_cases(CARRIED / name)[:3]
    with llm_with_graphs(folder) as llm:
        runner = runner_of(llm)
        runner.launch = launch = mock.Mock(wraps=runner.launch)
        for graphs in kinds_of(runner).values():
            graphs.replay = mock.Mock(wraps=graphs.replay)
        check_together(llm, cases)
        replays = {kind: graphs.replay.call_count for kind, graphs in kinds_of(runner).items()}
    steps = [call.args[0] for call in launch.call_args_list]
    assert min(replays.values()) > 0
    assert replays["prefill"] + replays["decode"] == len(steps)
    assert replays["tower"] == sum(bool(step.encode) for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_a_gpu_s_drafts_with_every_kind_of_cache(built, name, monkeypatch):
    monkeypatch.setattr(builder, "policy_for", lambda _, rows: policy_for("cuda", rows))
    with llm_with_graphs(built(name).folder, rows=VERIFY_ROWS) as llm:
        llm._engine.core.async_scheduling = False  # or so few tokens would all be overlapped
        check_with_drafts(llm, built(name).expected[:2])


def test_lora_adapters_through_all_graphs(tiny, tiny_cases, adapters):
    with llm_with_graphs(tiny, enable_lora=True) as llm:
        assert all(graphs.sizes for graphs in kinds_of(runner_of(llm)).values())
        check_interleaved(llm, tiny_cases[:2], adapters)


@needs_triton
@pytest.mark.slow
def test_the_triton_kernels_take_padded_steps(built):
    family = built("qwen2_5_vl")
    case = min(family.expected, key=lambda case: len(case.prompt_token_ids))
    with gpu_llm(family.folder) as llm, mock.patch.object(Graphs, "_check"):
        if not runner_of(llm).graphs.sizes:
            with mock.patch.object(model_runner, "token_sizes", lambda most: [most]):
                tokens = len(case.prompt_token_ids) + 5
                runner_of(llm).capture_graphs(2, 512, EagerCapturer(), tokens, 1)
        check_together(llm, [case])


class Stale(EagerCapturer):
    """As a graph that holds a copy of this input, and not its buffer."""

    def __init__(self, name):
        self._name = name

    def record(self, work):
        buffer = work.func.__self__._buffers.get(self._name)
        if buffer is None:
            return work
        captured = buffer.clone()
        return lambda: (buffer.copy_(captured), work())


@pytest.mark.parametrize(
    ("name", "kind", "size"),
    [
        ("embeddings", "prefill", "200 tokens"),
        ("deepstack.0", "prefill", "200 tokens"),
        ("embedded", "tower", "768 encoder rows"),
        ("places", "tower", "768 encoder rows"),
    ],
)
def test_a_faulty_kind_of_graph_is_dropped_alone(built, caplog, name, kind, size):
    family = built("qwen3_vl")
    with llm_with_graphs(family.folder, Stale(name)) as llm:
        assert [k for k, graphs in kinds_of(runner_of(llm)).items() if not graphs.sizes] == [kind]
        check_together(llm, family.expected[:1])
    assert f"SELF-CHECK FAILED: the CUDA graph for {size} (ArithmeticError" in caplog.text


def test_any_named_input_is_copied_and_padded_with_zeros():
    def examples(size):
        for value in (1, 2):
            yield {"x": torch.full((size, 2), float(value)), "adapters": torch.arange(size)}

    def function(inputs):
        return inputs["x"] + inputs["adapters"][:, None]

    graphs = Graphs("rows", function, reference_kernels(), TPGroup())
    assert graphs.capture(EagerCapturer(), [2, 4], examples)
    inputs = {"x": torch.full((3, 2), 0.5), "adapters": torch.tensor([7, 8, 9])}
    assert graphs.replay(4, inputs)[:, 0].tolist() == [7.5, 8.5, 9.5, 0]
    with pytest.raises(KeyError, match="adapters"):
        graphs.replay(4, {"x": inputs["x"]})


def test_padding_is_small_and_always_has_its_graph_s_shape():
    sizes = padding.token_sizes(8192)
    pad = padding.Padding(blocks=9, block_size=16, max_rows=256)
    for tokens in (2, 31, 32, 33, 257, 1025, 4097, 8191, 8192):
        for decoding in {0, min(tokens - 2, 255)}:
            chunks = [Chunk([1], 5)] * decoding + [Chunk([1] * (tokens - decoding), 0)]
            size, padded = pad.for_prefill(chunks, sizes)
            assert sum(len(chunk.token_ids) for chunk in padded) == size
            assert len(padded) == min(size - 1, 257)
            assert size <= max(tokens + 128, tokens * 9 / 8)
    assert pad.for_prefill([Chunk([1] * 8193, 0)], sizes) is None


@dataclass(frozen=True)
class ThreadRank(TPGroup):
    """Ranks as threads. A collective that one of them skips breaks the barrier."""

    barrier: threading.Barrier = None
    parts: dict = None

    def _exchange(self, x):
        self.parts[self.rank] = x.clone()
        self.barrier.wait(20)
        parts = [self.parts[rank] for rank in range(self.size)]
        self.barrier.wait(20)
        return parts

    def all_reduce(self, x):
        return torch.stack(self._exchange(x)).sum(0)

    def gather_columns(self, x, total):
        parts = self._exchange(x)
        return None if self.rank else torch.cat(parts, dim=1)


def run_rank(folder, tp_group, limits):
    """Returns its sizes, and the logits of a step with two images and of a decode step."""
    checkpoint = Checkpoint(folder)
    config = read_model_config(checkpoint)
    kernels = reference_kernels()
    model = load_model(config, SafetensorsFiles(checkpoint.weight_paths()), kernels, tp_group)
    runner = ModelRunner(model, kernels, tp_group, blocks=8, block_size=16)
    runner.capture_graphs(limits[0], 64, EagerCapturer(), *limits[1:])
    logits = []
    sample = runner._sampler.sample
    runner._sampler.sample = lambda own, rest: logits.append(own.clone()) or sample(own, rest)
    side = config.tower.tile_size
    tiles = np.random.default_rng(1).integers(256, size=(2, side, side, 3), dtype=np.uint8)
    rows = ImageRows(np.array([1, 2]), np.array([0, 1]), np.array([0, 1]))
    first = Step(
        [Chunk([5] * 9, 0, image_rows=rows, seq_index=1)],
        [0],
        encode=dict(enumerate(tiles)),
        item_rows=dict.fromkeys((0, 1), config.rows_per_tile),
        block_updates=[BlockUpdate(1, 0, 0, [3])],
    )
    for step in (first, Step([Chunk([-1], 9, seq_index=1)], [0])):
        runner.launch(step.for_rank(tp_group.rank, tp_group.size))
    return [graphs.sizes for graphs in kinds_of(runner).values()], logits


@pytest.mark.parametrize("second", [(2, 20, 2), (0, 0, 0)], ids=["less memory", "none"])
def test_ranks_with_unequal_plans_capture_the_same_graphs(tiny, second):
    shared = (threading.Barrier(2), {})
    with ThreadPoolExecutor(2) as pool:
        ranks = [
            pool.submit(run_rank, tiny, ThreadRank(rank, 2, *shared), limits)
            for rank, limits in enumerate([(4, 64, 3), second])
        ]
    (sizes, logits), (other_sizes, other_logits) = (rank.result() for rank in ranks)
    assert sizes == other_sizes and all(map(bool, sizes)) == bool(second[0])
    assert not other_logits
    assert_close(logits, run_rank(tiny, TPGroup(), (0, 0, 0))[1], atol=1e-4, rtol=1e-4)


def test_a_clip_s_patches_are_those_of_the_convolution_over_time(built):
    checkpoint = Checkpoint(built("qwen3_vl").folder)
    config = read_model_config(checkpoint)
    source = SafetensorsFiles(checkpoint.weight_paths())
    model = load_model(config, source, reference_kernels(), TPGroup())
    stored = load_file(*checkpoint.weight_paths())
    weight, bias = (
        stored[f"model.visual.patch_embed.proj.{n}"].float() for n in ("weight", "bias")
    )
    side = config.cell_size
    clip = torch.randn(config.frames, side, side, 3, generator=torch.Generator().manual_seed(0))
    frames = torch.stack([clip, clip[:1].expand_as(clip)]).permute(0, 4, 1, 2, 3)
    expected = torch.conv3d(frames, weight, bias, stride=weight.shape[2:])
    embedded = model.tower_inputs([clip, clip[0]])["embedded"]
    assert_close(embedded, expected.flatten(2).transpose(1, 2).flatten(0, 1))


def test_separators_are_computed_with_the_model_s_gpu_as_the_current_one(monkeypatch):
    """Phi-3's go through its projector, and Triton launches on the current GPU."""
    current = [torch.device("cuda:0")]

    @contextmanager
    def make_current(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", make_current)
    model = mock.Mock(embed_separators=lambda: current[-1])
    kernels = Kernels(torch.device("cuda:1"), torch.float32)
    assert list(tower_runner.TowerRunner(model, kernels, TPGroup()).rows.values()) == [
        kernels.device
    ]
