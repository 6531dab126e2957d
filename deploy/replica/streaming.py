"""Follows a job's generations from an event loop, and gathers their news into updates."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from foveate.deploy.messages import OutputDelta, PromptUsage, ReplicaRequest
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import EngineStopped


async def updates_of(
    handles: list[RequestHandle],
    job: ReplicaRequest,
    answers_each: int,
    token_bytes: Callable[[int], bytes],
    pause: Callable[[], float],
) -> AsyncGenerator[OutputDelta, None]:
    """One in all, unless the job streams. Raises what any of the generations fails with."""
    loop, news, ended = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def raise_flag(flag: asyncio.Event) -> None:
        if not flag.is_set():  # waking the loop takes the interpreter from the engine
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(flag.set)

    def note_end(handle: RequestHandle) -> None:
        if handle.exception or all(one.output.finished for one in handles):
            raise_flag(ended)

    with contextlib.ExitStack() as stack:
        reads = {}
        for number, handle in enumerate(handles):
            reads[number] = stack.enter_context(handle.reading(lambda: raise_flag(news)))
            handle.future.add_done_callback(lambda _, own=handle: note_end(own))  # type: ignore[misc]
        unannounced = set(reads) if job.wants_token_ids else set()
        news.set()
        while reads:
            await (news if job.stream else ended).wait()
            news.clear()
            update = OutputDelta()
            for number, read in list(reads.items()):
                output = handles[number].output
                was_finished, pieces = output.finished, read() or []
                if (failure := handles[number].exception) is not None:
                    raise copy.copy(failure)
                if any(piece.finish_reason == "abort" for piece in pieces):
                    raise EngineStopped("The model has shut down.")
                if was_finished:
                    del reads[number]
                if pieces:
                    first = number * answers_each
                    update.outputs += [replace(one, index=first + one.index) for one in pieces]
                    update.prompts[number] = PromptUsage(
                        len(output.prompt_token_ids),
                        output.num_cached_tokens,
                        output.num_image_tokens,
                        output.detail_reduced,
                        output.prompt_token_ids if number in unannounced else None,
                    )
                    unannounced.discard(number)
            if update.outputs:
                if ids := {
                    n for one in update.outputs for step in one.logprobs or () for n in step
                }:
                    update.token_bytes = await asyncio.to_thread(_spell, ids, token_bytes)
                yield update
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), pause())


def _spell(token_ids: set[int], token_bytes: Callable[[int], bytes]) -> dict[int, bytes]:
    return {token_id: token_bytes(token_id) for token_id in token_ids}
