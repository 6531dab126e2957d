"""Batches a request's new tokens into stream updates, on an event loop."""

import asyncio
import contextlib
import copy
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from foveate.cluster.ray_compat import serve_proxy_uses_grpc
from foveate.deploy.messages import OutputDelta, PromptUsage, ReplicaRequest, RequestId
from foveate.deploy.relay import DeltaSender
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import EngineStopped
from foveate.workers.memory.machine import usable_cores

# Ray spends CPU time on each chunk, so tokens are sent in batches. On a small machine the model
# needs that time, so the batches are larger.
_CHUNK_SECONDS = 0.1 if usable_cores() <= 4 else 0.025
# Over all streams. Chunks that the gateway and the proxy cannot keep up with delay every response.
_MAX_CHUNKS_PER_SECOND = 2560 if serve_proxy_uses_grpc() else 1000
_STREAMS_TO_RELAY = 8  # for fewer, their own streams cost less than the relay's call


class StreamPacer:
    """Decides when and how a replica's streams send their chunks."""

    def __init__(self, sender: DeltaSender) -> None:
        self.num_streams = 0
        self._sender = sender

    def next_chunk_time(self, now: float) -> float:
        """On a grid, so that many streams' chunks can travel together."""
        streams = self.num_streams
        if streams >= _STREAMS_TO_RELAY:
            streams = max(streams, self._sender.gateway_streams)
        interval = max(_CHUNK_SECONDS, streams / _MAX_CHUNKS_PER_SECOND)
        return round((now + interval) / _CHUNK_SECONDS) * _CHUNK_SECONDS

    async def relay(self, request_id: RequestId, delta: OutputDelta) -> bool:
        """False if the request's own stream has to carry the delta."""
        return self.num_streams >= _STREAMS_TO_RELAY and await self._sender.send(request_id, delta)


async def stream_deltas(
    handles: list[RequestHandle],
    request: ReplicaRequest,
    outputs_per_prompt: int,
    token_bytes: Callable[[set[int]], dict[int, bytes]],
    pacer: StreamPacer,
) -> AsyncGenerator[OutputDelta, None]:
    """Yields a single delta unless the request streams. Raises the error of any failed prompt.

    The deltas that `pacer` has relayed are left out.
    """
    loop = asyncio.get_running_loop()
    has_output = asyncio.Event()
    ended = asyncio.Event()

    def set_threadsafe(event: asyncio.Event) -> None:
        if not event.is_set():  # waking the loop takes the GIL from the engine's thread
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(event.set)

    def on_prompt_done(_: object) -> None:
        if any(h.exception for h in handles) or all(h.output.finished for h in handles):
            set_threadsafe(ended)

    with contextlib.ExitStack() as stack:
        readers = {}  # of unfinished prompts
        for index, handle in enumerate(handles):
            readers[index] = stack.enter_context(handle.reading(lambda: set_threadsafe(has_output)))
            handle.future.add_done_callback(on_prompt_done)
        needs_token_ids = set(readers) if request.return_token_ids else set()
        # Random, so that a gateway cannot mix these with those of a replica that died.
        first_number = secrets.randbits(60)
        number = first_number
        if not request.stream:
            has_output.set()
            await ended.wait()
        while readers:
            delta = OutputDelta(number=number)
            for index, read in list(readers.items()):
                output = handles[index].output
                if output.finished:  # checked before the read, which then misses no token
                    del readers[index]
                unread = read() or []
                if (error := handles[index].exception) is not None:
                    raise copy.copy(error)
                if any(new.finish_reason == "abort" for new in unread):
                    raise EngineStopped("The model has shut down.")
                if unread:
                    offset = index * outputs_per_prompt
                    delta.outputs += [replace(new, index=offset + new.index) for new in unread]
                    delta.prompts[index] = PromptUsage.of(output, index in needs_token_ids)
                    needs_token_ids.discard(index)
            if delta.outputs:
                deadline = pacer.next_chunk_time(loop.time())
                steps = (step for new in delta.outputs for step in new.logprobs or ())
                if token_ids := set().union(*steps):
                    delta.token_bytes = await asyncio.to_thread(token_bytes, token_ids)
                if not (readers and number > first_number and await pacer.relay(request.id, delta)):
                    yield delta
                number += 1
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await ended.wait()
            elif has_output.is_set():
                has_output.clear()  # only now, so that steady streams never have to be woken
            elif readers:
                await has_output.wait()
