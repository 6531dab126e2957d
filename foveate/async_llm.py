"""`AsyncLLM`, vLLM's interface for streaming from an event loop."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

from foveate.cluster.launch import start_engine
from foveate.workers.config.engine_args import EngineArgs
from foveate.workers.config.lora import LoRARequest
from foveate.workers.config.options import DEFAULT_MODEL, EngineOptions
from foveate.workers.config.sampling_params import RequestOutputKind, SamplingParams
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.outputs import CompletionOutput, RequestOutput


class AsyncLLM:
    """Takes the options of `LLM`. The constructor blocks while the model loads."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._engine = start_engine(EngineOptions.parse({"model": model, **options}))
        self._close = weakref.finalize(self, self._engine.close)
        self._handles: dict[str, RequestHandle] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**asdict(engine_args))

    async def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says. The last one is `finished`.

        An invalid prompt raises an error. Cancelling or closing the generator aborts the request.
        """
        if not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string, not {type(request_id).__name__}.")
        if not isinstance(sampling_params, SamplingParams | None):
            raise TypeError("sampling_params must be a foveate.SamplingParams, or None.")
        if not isinstance(lora_request, LoRARequest | None):
            raise TypeError("lora_request must be a foveate.LoRARequest, or None.")
        if (earlier := self._handles.get(request_id)) and not earlier.output.finished:
            raise ValueError(f"The request {request_id!r} is still running: use another id.")
        params = sampling_params or self._engine.default_params
        kind = RequestOutputKind(params.output_kind)
        handle = self._engine.submit(prompt, params, lora=lora_request)
        handle.output.request_id = request_id
        self._handles[request_id] = handle
        try:
            async with contextlib.aclosing(_outputs(handle, kind)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            self._engine.abort(handle)
            if self._handles.get(request_id) is handle:  # a later request may have the id
                del self._handles[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with `finish_reason="abort"`. An unknown id has no effect."""
        for one in [request_id] if isinstance(request_id, str) else request_id:
            if handle := self._handles.get(one):
                self._engine.abort(handle)

    def get_tokenizer(self) -> Any:
        """Returns the checkpoint's transformers tokenizer."""
        return self._engine.tokenizer

    def shutdown(self) -> None:
        """Aborts all requests, and frees the model."""
        self._close()


AsyncLLMEngine = AsyncLLM


async def _outputs(
    handle: RequestHandle, kind: RequestOutputKind
) -> AsyncGenerator[RequestOutput, None]:
    loop = asyncio.get_running_loop()
    updated = asyncio.Event()
    so_far: dict[int, CompletionOutput] = {}

    def wake() -> None:
        if not updated.is_set():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(updated.set)

    with handle.reading(wake) as read:
        while True:
            updated.clear()
            deltas = read() or []
            for delta in deltas:
                so_far[delta.index] = _extended(so_far.get(delta.index), delta)
            if handle.exception is not None:
                raise handle.exception
            finished = sum(one.finished() for one in so_far.values()) == handle.num_completions
            if finished or (deltas and kind != RequestOutputKind.FINAL_ONLY):
                whole = [so_far[index] for index in sorted(so_far)]
                outputs = deltas if kind == RequestOutputKind.DELTA else whole
                yield replace(handle.output, outputs=outputs, finished=finished)
            if finished:
                return
            await updated.wait()


def _extended(earlier: CompletionOutput | None, delta: CompletionOutput) -> CompletionOutput:
    if earlier is None:
        return delta
    return replace(
        delta,
        text=earlier.text + delta.text,
        token_ids=earlier.token_ids + delta.token_ids,
        logprobs=earlier.logprobs and earlier.logprobs + (delta.logprobs or []),
        cumulative_logprob=(delta if delta.logprobs else earlier).cumulative_logprob,
    )
