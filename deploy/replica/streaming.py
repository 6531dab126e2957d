"""Batches a request's new tokens into stream updates, on an event loop."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from foveate.deploy.messages import OutputDelta, PromptUsage, ReplicaRequest
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import EngineStopped


async def stream_deltas(
    handles: list[RequestHandle],
    request: ReplicaRequest,
    outputs_per_prompt: int,
    token_bytes: Callable[[set[int]], dict[int, bytes]],
    chunk_interval: Callable[[], float],
) -> AsyncGenerator[OutputDelta, None]:
    """Yields a single delta unless the request streams. Raises the error of any failed prompt."""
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
        has_output.set()
        while readers:
            await (has_output if request.stream else ended).wait()
            has_output.clear()
            delta = OutputDelta()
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
                    delta.prompts[index] = PromptUsage(
                        len(output.prompt_token_ids),
                        output.num_cached_tokens,
                        output.num_image_tokens,
                        output.detail_reduced,
                        output.prompt_token_ids if index in needs_token_ids else None,
                    )
                    needs_token_ids.discard(index)
            if delta.outputs:
                steps = (step for new in delta.outputs for step in new.logprobs or ())
                if token_ids := set().union(*steps):
                    delta.token_bytes = await asyncio.to_thread(token_bytes, token_ids)
                yield delta
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), chunk_interval())
