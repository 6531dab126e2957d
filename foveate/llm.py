"""`LLM`, the interface for offline inference."""

import logging
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import asdict
from typing import Any, Self

from tqdm.auto import tqdm

from foveate.cluster.launch import start_engine
from foveate.processors.chat.template import given_template
from foveate.processors.prompts import Chat, Detail, PromptInput
from foveate.workers.config.engine_args import EngineArgs
from foveate.workers.config.lora import LoRARequest
from foveate.workers.config.options import DEFAULT_MODEL, EngineOptions
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.outputs import RequestOutput

logger = logging.getLogger(__name__)

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model, by its hub id or folder. docs/api.md lists the options."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._engine = start_engine(EngineOptions.parse({"model": model, **options}))
        self._close = weakref.finalize(self, self._engine.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**asdict(engine_args))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order.

        A single invalid prompt raises an error. In a list, it gets `finish_reason="error"`.
        """
        is_single = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
        listed: list[Any] = [prompts] if is_single else list(prompts)
        if mm_processor_kwargs:
            listed = [_with_processor_kwargs(prompt, mm_processor_kwargs) for prompt in listed]
        return self._run(listed, sampling_params, lora_request, use_tqdm, is_single)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        separate_reasoning: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        detail: Detail | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation of OpenAI-style messages or a list of them."""
        is_batch = isinstance(messages, list | tuple) and (
            not messages or any(isinstance(item, list | tuple) for item in messages)
        )
        conversations: Sequence[Any] = messages if is_batch else [messages]
        template = given_template(chat_template)
        chats = [
            Chat(
                messages=conversation,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
                detail=detail,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                separates_reasoning=separate_reasoning or bool(tools),
            )
            for conversation in conversations
        ]
        return self._run(chats, sampling_params, lora_request, use_tqdm, is_single=not is_batch)

    def get_tokenizer(self) -> Any:
        """Returns the checkpoint's transformers tokenizer."""
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the checkpoint's defaults, which apply where `sampling_params` is None."""
        return self._engine.default_params.clone()

    def close(self) -> None:
        """Frees the model. `with` and `del` do the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prompts: Sequence[PromptInput],
        params: Params,
        adapters: Adapters,
        use_tqdm: bool,
        is_single: bool,
    ) -> list[RequestOutput]:
        handles: list[RequestHandle] = []
        try:
            count = len(prompts)
            for prompt, sampling, lora in zip(
                prompts,
                self._params_for(count, params),
                _adapters_for(count, adapters),
                strict=True,
            ):
                handles.append(self._engine.submit(prompt, sampling, lora=lora))
            finished = as_completed([handle.future for handle in handles])
            for _ in tqdm(finished, "Answers", len(handles), disable=not use_tqdm, unit="prompt"):
                pass
        except BaseException:  # after Ctrl-C, the requests must not keep running
            for handle in handles:
                self._engine.abort(handle)
            raise
        if is_single:
            return [handles[0].result()]
        for index, handle in enumerate(handles):
            if handle.output.error is not None:
                logger.warning("Prompt %d failed: %s", index, handle.output.error)
        return [handle.output for handle in handles]

    def _params_for(self, count: int, params: Params) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self._engine.default_params] * count
        is_list = isinstance(params, list | tuple)
        if not is_list or not all(isinstance(item, SamplingParams) for item in params):
            raise TypeError("sampling_params must be a foveate.SamplingParams, or a list of them.")
        if len(params) != count:
            raise ValueError(
                f"{len(params)} sampling_params for {count} prompts: give one, or one for each."
            )
        return params


def _adapters_for(count: int, adapters: Adapters) -> Sequence[LoRARequest | None]:
    listed: Sequence[Any] = adapters if isinstance(adapters, list | tuple) else [adapters] * count
    if not all(isinstance(item, LoRARequest | None) for item in listed):
        raise TypeError("lora_request must be a foveate.LoRARequest, or a list of them and None.")
    if len(listed) != count:
        raise ValueError(
            f"{len(listed)} lora_request for {count} prompts: give one, or one for each."
        )
    return listed


def _with_processor_kwargs(prompt: Any, defaults: Mapping[str, Any]) -> Any:
    """The prompt's values override `defaults`. A malformed prompt is left for the engine."""
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if isinstance(fields, Mapping):
        overrides = fields.get("mm_processor_kwargs") or {}
        if isinstance(overrides, Mapping):
            return {**fields, "mm_processor_kwargs": {**defaults, **overrides}}
    return prompt
