"""The running engine, on a tiny model."""

import contextlib
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from foveate import SamplingParams
from foveate.workers.config.options import EngineOptions
from foveate.workers.startup import start_local_engine
from tests.support.answers import greedy
from tests.support.checkpoints.idefics3 import Case
from tests.support.pictures import picture


@pytest.fixture
def start(tiny):
    with contextlib.ExitStack() as stack:

        def make(**options):
            parsed = EngineOptions.parse({"model": tiny, "dtype": "float32", **options})
            return stack.enter_context(contextlib.closing(start_local_engine(parsed)))

        yield make


def hold_steps(engine):
    """From now on, each step waits for a release of the returned semaphore."""
    gate = threading.Semaphore(0)
    launch = engine.core.executor.launch
    engine.core.executor.launch = lambda step: gate.acquire(timeout=60) and launch(step)
    return gate


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_stream_comes_as_it_is_made_and_adds_up_to_the_whole(start):
    engine = start()
    gate = hold_steps(engine)
    handle = engine.submit("Hello", greedy(40))
    stream = handle.stream()
    gate.release()
    pieces = [next(stream)]
    assert len(pieces[0].token_ids) == 1 and not handle.future.done()
    gate.release(39)
    pieces += stream
    whole = handle.result().outputs[0]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_several_answers_stream_together(start):
    handle = start().submit("Hello", greedy(30, n=2, temperature=1))
    pieces = list(handle.stream())
    for whole in handle.result().outputs:
        assert "".join(piece.text for piece in pieces if piece.index == whole.index) == whole.text


def test_abort_frees_a_request_in_any_state(start):
    engine = start(max_num_seqs=2, max_num_batched_tokens=8)
    gate = hold_steps(engine)
    scheduler = engine.core.scheduler
    decoding = engine.submit("Hi", greedy(400))
    gate.release()
    next(decoding.stream())
    prefilling = engine.submit("long " * 60, greedy(9))
    queued = [engine.submit("later", greedy(9)) for _ in range(9)]
    wait_until(lambda: prefilling.output.prompt_token_ids)
    gate.release(4)
    for handle in (*queued, prefilling, decoding):
        engine.abort(handle)
        assert handle.result().outputs[0].finish_reason == "abort"
    assert decoding.output.outputs[0].token_ids
    gate.release(10)
    wait_until(lambda: not engine.core.has_work)
    assert scheduler.kv_cache.pool.num_free == scheduler.kv_cache.pool.size
    assert engine.submit("Next", greedy(2)).result().outputs[0].finish_reason == "length"


def test_a_request_that_breaks_a_step_fails_alone(start, tiny_reference):
    engine = start()
    embeddings = engine.core.executor._model.decoder._embeddings
    embeddings[engine.tokenizer.encode("~")] = float("nan")
    good = [tiny_reference.answer(Case("What?", [picture(40, 60, n)])) for n in range(4)]
    gate = hold_steps(engine)
    handles = [engine.submit(case.prompt, case.params) for case in good]
    bad = engine.submit("a ~ b", greedy(5))
    wait_until(lambda: all(g.output.prompt_token_ids for g in (*handles, bad)))
    gate.release(1000)
    for case, handle in zip(good, handles, strict=True):
        case.check(handle.result())
    with pytest.raises(RuntimeError, match="no token has a finite score"):
        bad.result()


def test_images_are_decoded_in_threads_and_only_so_far_ahead(start):
    class Watched:
        def __array__(self, *_, **__):
            readers.append(threading.current_thread().name)
            return np.zeros((8, 8, 3), np.uint8)

    engine = start(max_num_seqs=2)
    readers = []
    gate = hold_steps(engine)
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": Watched()}}
    handles = [engine.submit(prompt, greedy(1)) for _ in range(100)]
    wait_until(lambda: len(readers) >= 4)
    time.sleep(0.3)
    assert len(readers) <= 2 + 2 * 16  # max_num_seqs, and two for each thread
    gate.release(1000)
    assert all(handle.result().finished for handle in handles)
    assert {name.rpartition("-")[0] for name in readers} == {"foveate-input"}


def test_auto_detail_lets_the_answer_reach_max_tokens(start, tiny_reference):
    image = picture(90, 90)
    full = tiny_reference.processor(text="<image>?", images=[image])["input_ids"][0]
    prompt = {"prompt": "<image>?", "multi_modal_data": {"image": image}}
    output = start(max_model_len=len(full) + 3).submit(prompt, greedy(30)).result()
    assert output.detail_reduced and len(output.outputs[0].token_ids) == 30


def test_closing_ends_what_is_left(start):
    engine = start(max_num_seqs=1)
    handles = [engine.submit("Hi", greedy(500)) for _ in range(50)]
    engine.close()
    assert handles[-1].result().outputs[0].finish_reason == "abort"
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit("Hi", SamplingParams())


def test_a_fault_in_the_engine_itself_leaves_nobody_waiting(start):
    engine = start()
    engine.core.scheduler.schedule = lambda: 1 / 0
    with pytest.raises(RuntimeError, match="The engine stopped"):
        engine.submit("Hi", greedy(3)).result()


def test_kv_memory_is_touched_only_as_it_is_used(start):
    before = psutil.Process().memory_info().rss
    start(device="cpu", kv_cache_memory_bytes=2**32).submit("Hi", greedy(100)).result()
    assert psutil.Process().memory_info().rss - before < 2**27


def test_a_plain_script_exits_and_never_imports_ray(tiny):
    script = (
        "import sys, foveate; llm = foveate.LLM(sys.argv[1]);"
        "llm.generate('Hi', foveate.SamplingParams(max_tokens=2));"
        "print([name for name in ('ray', 'fastapi', 'torchvision') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script, tiny], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n")
    assert "Answers: 100%" in done.stderr
