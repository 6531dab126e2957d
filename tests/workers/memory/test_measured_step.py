"""Sizing a GPU's KV cache by a measured step. The model runs on the CPU, and torch.cuda is fake."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from foveate import LLM, ModelError
from foveate.models.files import resolve_files
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.loading import RankInfo, load_runner
from foveate.workers.memory.hardware import Hardware
from foveate.workers.runner.model_runner import ModelRunner
from tests.support.answers import greedy
from tests.support.gpu import runner_of

TOTAL = 8 * GIB
STEP = {"max_num_batched_tokens": 96, "max_num_batched_tiles": 2, "max_num_seqs": 4}


class Card:
    """Has `free` bytes once the model is loaded, and a step takes `peak` more."""

    def __init__(self, folder, free=TOTAL, peak=0):
        self.folder = folder
        self.free = free
        self.peak = peak
        self.steps = []
        self.cache_blocks = []
        self.capture = mock.Mock()

    def load(self, **options):
        options = EngineOptions(model=str(self.folder), device="cpu", **STEP, **options)
        launch = ModelRunner.launch
        make = ModelRunner.__init__
        since_reset = []

        def watched_launch(runner, step):
            self.steps.append(step)
            since_reset.append(self.peak)
            launch(runner, step)

        def watched_make(runner, model, kernels, tp_group, blocks, block_size):
            self.cache_blocks.append(blocks)
            make(runner, model, kernels, tp_group, min(blocks, 1), block_size)

        cuda = {
            "mem_get_info": lambda _: (self.free, TOTAL),
            "memory_allocated": lambda _: GIB,
            "memory_reserved": lambda _: GIB,
            "reset_peak_memory_stats": lambda _: since_reset.clear(),
            "max_memory_reserved": lambda _: GIB + sum(since_reset),
        }
        runner = {"launch": watched_launch, "__init__": watched_make}
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
            stack.enter_context(
                mock.patch.multiple(ModelRunner, capture_graphs=self.capture, **runner)
            )
            card = Hardware.gpu(TOTAL, torch.float32)
            stack.enter_context(mock.patch.object(Hardware, "measure", lambda *_: card))
            return load_runner(options, resolve_files(options.file_request), RankInfo())[1].plan


def test_the_largest_step_runs_before_the_cache_exists_and_its_peak_is_left_free(tiny):
    estimated = Card(tiny).load()
    card = Card(tiny, peak=estimated.activation_bytes + GIB)
    plan = card.load()
    (step,) = card.steps
    assert sum(len(chunk.token_ids) for chunk in step.chunks) == 96
    assert len(step.encode) == 2 and step.chunks[0].image_rows is not None
    assert len(step.sampling.added) == len(step.sampled_chunks) >= 4
    assert card.cache_blocks == [0, plan.blocks]
    assert plan.activation_bytes == card.peak
    assert plan.kv_cache_bytes == pytest.approx(estimated.kv_cache_bytes - GIB, abs=2**16)


def test_a_partly_used_card_keeps_headroom(tiny):
    plan = Card(tiny, free=3 * GIB, peak=GIB).load()
    left = 3 * GIB - GIB - plan.kv_cache_bytes - plan.tile_cache_bytes - plan.graph_bytes
    assert left == pytest.approx(GIB // 4, abs=2**16)


def test_a_given_cache_size_is_kept_or_refused(tiny):
    given = {"kv_cache_memory_bytes": GIB, "enforce_eager": True, "mm_processor_cache_gb": 0}
    assert Card(tiny, free=2 * GIB, peak=GIB).load(**given).kv_cache_bytes > GIB - 2**16
    with pytest.raises(ModelError, match=r"needs 1\.00 GiB.*leave 0\.50 GiB.*kv_cache_memory"):
        Card(tiny, free=2 * GIB, peak=GIB * 3 // 2).load(**given)


def test_a_step_that_does_not_fit_stops_the_start(tiny):
    full = torch.OutOfMemoryError("CUDA out of memory.")
    with (
        mock.patch.object(ModelRunner, "_run_decoder", side_effect=full),
        pytest.raises(ModelError, match=r"96 tokens and 2 tiles does not fit.*Lower max_num_b"),
    ):
        Card(tiny).load()


@pytest.mark.parametrize(
    ("options", "captured"),
    [({}, True), ({"enforce_eager": True}, False), ({"tensor_parallel_size": 2}, True)],
    ids=str,
)
def test_graphs_are_captured_where_they_are_wanted(tiny, options, captured):
    card = Card(tiny)
    assert bool(card.load(**options).graph_bytes) == captured
    (max_rows, max_model_len), limits = card.capture.call_args
    assert (bool(max_rows), max_model_len) == (captured, 512)
    assert (limits["max_tokens"], bool(limits["max_tiles"])) == (96 * captured, captured)


def test_the_retry_after_running_out_of_memory_starts_with_an_empty_cache(tiny):
    events = []
    with LLM(tiny, device="cpu") as llm:
        runner = runner_of(llm)
        run = runner._run_decoder

        def fails_once(*arguments):
            events.append("step")
            if len(events) == 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return run(*arguments)

        runner._run_decoder = fails_once
        with mock.patch.object(torch.cuda, "empty_cache", lambda: events.append("empty")):
            assert llm.generate("Hello there", greedy(2))[0].error is None
    assert events[:3] == ["step", "empty", "step"] and events.count("empty") == 1
