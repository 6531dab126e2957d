"""The graph runner's padding, buffers and self-check, with replays that run eagerly."""

import gc
import logging
import weakref
from collections import defaultdict
from contextlib import nullcontext, suppress
from unittest import mock

import pytest
import torch

from foveate import LLM
from foveate.workers.runner import cuda_graphs as graphs
from tests.support.answers import check_together, greedy
from tests.support.checkpoints.idefics3 import Case
from tests.support.checkpoints.recipes import CARRIED, load_cases
from tests.support.gpu import EagerCapturer, overlapping_llm, runner_of


def capture(llm, max_seqs, capturer=None):
    runner = runner_of(llm)
    runner._kernels.capturable = True
    runner.capture_graphs(max_seqs, llm._engine.max_model_len, capturer or EagerCapturer())
    return runner


def small(folder, **options):
    return overlapping_llm(folder, dtype="float32", kv_cache_memory_bytes=2**20, **options)


def written_slots(cache, before):
    """A comparison of bits, since what was never written may be NaN."""
    changed = (cache.keys.view(torch.int32) != before.view(torch.int32)).any(-1).any(1)
    return set(changed.flatten().nonzero().flatten().tolist())


def test_padded_replays_give_the_right_answers_and_write_only_their_own_slots(tiny, tiny_reference):
    # They end one after another, so that a row which was live becomes padding.
    cases = [tiny_reference.answer(Case("Why? " * (9 - n)), tokens=30 - 3 * n) for n in range(7)]
    with small(tiny, block_size=4) as llm:
        runner = capture(llm, 8)
        replays = []
        cache = runner._caches[-1]
        launch = runner.launch
        spare = llm._engine.core.scheduler.kv_cache.pool.size
        addresses = {name: buffer.data_ptr() for name, buffer in runner.graphs._buffers.items()}

        tables = defaultdict(dict)

        def watch(step):
            for update in step.block_updates:
                tables[update.seq_index].update(enumerate(update.blocks, update.first))
            cache.keys[spare] = 7  # so that a write shows, though padding always writes the same
            before = cache.keys.clone()
            decode = runner._padding.for_decode(step.chunks, runner.graphs.sizes)
            launch(step)
            if decode:
                padded = decode.chunks
                own = {tables[c.seq_index][c.start // 4] * 4 + c.start % 4 for c in step.chunks}
                own |= {spare * 4} if len(padded) > len(step.chunks) else set()
                replays.append((len(step.chunks), len(padded), written_slots(cache, before), own))

        runner.launch = watch
        with mock.patch.object(runner.graphs, "replay", wraps=runner.graphs.replay) as replay:
            check_together(llm, cases)
        assert addresses == {n: buffer.data_ptr() for n, buffer in runner.graphs._buffers.items()}
    assert replay.call_count == len(replays) > 20
    assert {(1, 1), (2, 2), (3, 4), (5, 8)} <= {replayed[:2] for replayed in replays}
    assert all(written == own for _, _, written, own in replays)


@pytest.mark.parametrize("name", ["deepseek_vl2_small", "phi35_vision"])
def test_experts_latents_and_long_rope_through_graphs(checkpoint_of, name):
    cases = load_cases(CARRIED / name)
    cases = [cases[0], cases[2], next(c for c in cases if c.name.startswith("two_images"))]
    with overlapping_llm(checkpoint_of(name), dtype="float32") as llm:
        assert capture(llm, 4).graphs.sizes == [1, 2, 4]
        check_together(llm, cases)


def test_more_sequences_than_the_largest_graph_run_eagerly(tiny, tiny_cases):
    with small(tiny) as llm:
        assert capture(llm, 2).graphs.sizes == [1, 2]
        check_together(llm, tiny_cases)


class Stale(EagerCapturer):
    """As a graph that holds a copy of an input, and not its buffer."""

    def __init__(self, llm, name):
        self._graphs = runner_of(llm).graphs
        self._name = name

    def record(self, work):
        buffer = self._graphs._buffers[self._name]
        captured = buffer.clone()
        return lambda: (buffer.copy_(captured), work())


class Refusing(EagerCapturer):
    def record(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    "fault", ["token_ids", "positions", "slots", "lengths", "key_ends", "tables", None]
)
def test_a_faulty_graph_is_reported_and_never_used(tiny, tiny_cases, caplog, fault):
    with small(tiny) as llm, caplog.at_level(logging.WARNING):
        assert capture(llm, 4, Stale(llm, fault) if fault else Refusing()).graphs.sizes == []
        check_together(llm, tiny_cases[-1:])
    assert "SELF-CHECK FAILED: the CUDA graph for 4 sequences" in caplog.text
    # The C++ kernel refuses lengths and key ends that disagree.
    causes = {None: "not permitted", "lengths": "key ends must", "key_ends": "key ends must"}
    assert causes.get(fault, "its replay is off by") in caplog.text


def test_a_graph_that_fails_on_another_rank_is_dropped_here_too(tiny, caplog):
    with small(tiny) as llm:
        own = runner_of(llm).graphs
        own._tp_group = mock.Mock(size=2, minimum=lambda values, device: [0])
        capture(llm, 4)
        assert own.sizes == [] and "on another rank" in caplog.text


def test_kernels_that_wait_for_the_device_are_not_captured(tiny, caplog):
    with LLM(tiny, device="cpu") as llm:
        runner_of(llm).capture_graphs(4, 512, Refusing())
        assert llm.generate("Hi", greedy(2))[0].error is None
    assert "without CUDA graphs" in caplog.text and "SELF-CHECK" not in caplog.text


@pytest.mark.parametrize("invalidated", [False, True])
def test_a_capture_that_fails_is_ended_and_leaves_the_thread_as_it_was(monkeypatch, invalidated):
    """Against torch's own signatures."""
    cuda = mock.create_autospec(torch.cuda.CUDAGraph), mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", cuda[0])
    for name in ("Stream", "stream", "current_stream", "graph_pool_handle", "current_device"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda[1], name))
    graph = cuda[0].return_value
    streams = cuda[1]
    streams.stream.return_value.__exit__.return_value = False
    graph.capture_end.side_effect = RuntimeError if invalidated else None
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", streams.end_pool, raising=False)

    def work():
        assert graph.capture_begin.called and not graph.capture_end.called and not gc.isenabled()
        raise ZeroDivisionError

    with pytest.raises(RuntimeError if invalidated else ZeroDivisionError):
        graphs.CudaGraphCapturer().record(work)
    assert streams.end_pool.called == (graph in graphs._INVALIDATED) == invalidated
    assert graph.capture_end.called and gc.isenabled()
    assert streams.stream.return_value.__exit__.called
    streams.current_stream.return_value.wait_stream.assert_called_with(streams.Stream.return_value)


def test_no_graph_is_freed_while_another_of_its_stream_can_be_replayed(monkeypatch):
    """torch would then free the cuBLAS workspace that the other one writes to."""
    alive = weakref.WeakSet()

    class Graph:
        def __init__(self):
            alive.add(self)

        capture_begin = capture_end = replay = lambda self, **options: None

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    capturer = graphs.CudaGraphCapturer()
    replay = capturer.record(lambda: None)
    capturer.record(lambda: None)  # dropped, as after a failed self-check
    with suppress(ZeroDivisionError):
        capturer.record(lambda: 1 / 0)
    del capturer
    assert len(alive) == 3
    del replay
    assert not alive  # with no collection: NCCL cannot shut down while a graph holds it
