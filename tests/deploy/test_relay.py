"""Streams whose deltas travel by the relay, with a call that fails in every way."""

import asyncio
import random

import pytest

from foveate.deploy.messages import OutputDelta, ReplicaRequest, RequestId
from foveate.deploy.relay import DeltaReceiver, DeltaSender
from foveate.deploy.replica import streaming
from foveate.workers.engine.request_handle import RequestHandle

STREAMS = 20
TOKENS = 60


@pytest.mark.parametrize("has_faults", [False, True])
def test_each_stream_has_all_its_tokens_once_and_in_order(monkeypatch, has_faults):
    monkeypatch.setattr(streaming, "_CHUNK_SECONDS", 0.002)
    monkeypatch.setattr(streaming, "_MAX_CHUNKS_PER_SECOND", 10**6)
    rng = random.Random(0)
    receiver = DeltaReceiver()
    calls = []
    carried_by_own = []

    async def broadcast(deltas):
        calls.append(len(deltas))
        fault = rng.choice([None, "lost", "late", "no reply", "no gateway"]) if has_faults else None
        if fault == "late":
            asyncio.get_running_loop().call_later(0.01, receiver.receive, deltas)
        if fault == "no gateway":
            return {}
        streams = receiver.receive(deltas) if fault in (None, "no reply") else 0
        if fault:
            raise ConnectionError
        return {"gateway": streams}

    async def read(number, handle, pacer):
        request = ReplicaRequest(RequestId("gateway", number), [], stream=True)

        async def own():  # slower than the relay, which overtakes it
            async for delta in streaming.stream_deltas([handle], request, 1, dict, pacer):
                carried_by_own.append(delta)
                await asyncio.sleep(rng.random() / 200)
                yield delta

        stream = receiver.merged(request.id, own())
        return [token async for delta in stream for token in delta.outputs[0].token_ids]

    async def main():
        pacer = streaming.StreamPacer(DeltaSender(broadcast))
        pacer.num_streams = STREAMS
        handles = [RequestHandle("", 1) for _ in range(STREAMS)]
        answers = asyncio.gather(*(read(n, handle, pacer) for n, handle in enumerate(handles)))
        for step in range(TOKENS):
            await asyncio.sleep(0.002)
            for n, handle in enumerate(handles):
                handle.append(
                    0, 100 * n + step, "x", None, "length" if step == TOKENS - 1 else None
                )
        return await answers

    answers = asyncio.run(main())
    assert answers == [list(range(100 * n, 100 * n + TOKENS)) for n in range(STREAMS)]
    assert max(calls) > 1
    assert has_faults or len(carried_by_own) == 2 * STREAMS


def test_an_error_ends_the_stream_and_a_reader_that_leaves_closes_the_call():
    receiver = DeltaReceiver()
    request_id = RequestId("gateway", 0)

    async def main():
        closed = asyncio.Event()

        async def own(fails):
            try:
                receiver.receive([(request_id, OutputDelta(number=n)) for n in (3, 8)])
                yield OutputDelta(number=7)  # 3 is from a replica that died
                if fails:
                    raise ConnectionError
                await asyncio.Event().wait()
            finally:
                closed.set()

        stream = receiver.merged(request_id, own(fails=False))
        assert [(await anext(stream)).number for _ in range(2)] == [7, 8]
        await stream.aclose()
        await asyncio.wait_for(closed.wait(), 60)
        stream = receiver.merged(request_id, own(fails=True))
        assert [(await anext(stream)).number for _ in range(2)] == [7, 8]
        with pytest.raises(ConnectionError):
            await anext(stream)

    asyncio.run(main())
    assert receiver.receive([]) == 0
