"""Runs transformers' `generate` a step at a time, so that our sampler chooses every token.

`generate` is the one entry that every model keeps working. It runs in a thread of its own, and
pauses in a logits processor until the engine sends the tokens that it is to choose.
"""

import copy
import queue
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from foveate.models.kernels.reference import Kernels
from foveate.models.parallel import TPGroup
from foveate.workers.sampling.sampler import sample
from foveate.workers.step import SampledToken, SamplingMetadata

# The engine samples and ends answers itself. Other settings are the publisher's, and stay.
_LEFT_TO_THE_ENGINE = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    **dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "eos_token_id", "stop_strings")),
    **dict.fromkeys(("max_length", "max_new_tokens", "min_length", "min_new_tokens")),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateStep:
    """Plain data. With `inputs` it starts a batch, and with neither that nor tokens it ends one."""

    inputs: Mapping[str, Any] | None = None
    max_new_tokens: int = 0
    tokens: list[int] = field(default_factory=list)  # each row's choice in the step before
    draws: dict[int, SamplingMetadata] = field(default_factory=dict)  # by row

    def for_rank(self, rank: int, size: int) -> Self:
        return self


class _Ended(BaseException):
    """Unwinds `generate`. Not an Exception, which a model's own code might catch."""


class _Call:
    """One call of `generate`."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], max_new_tokens: int) -> None:
        self._tokens: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        self._logits: queue.SimpleQueue[Tensor | Exception] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(model, inputs, max_new_tokens), daemon=True
        )
        self._thread.start()

    def advance(self, tokens: list[int]) -> Tensor:
        if tokens:
            self._tokens.put(tokens)
        logits = self._logits.get()
        if isinstance(logits, Exception):
            raise logits
        return logits

    def end(self) -> None:
        self._tokens.put(None)
        self._thread.join()

    def _run(self, model: Any, inputs: Mapping[str, Any], max_new_tokens: int) -> None:
        from transformers import LogitsProcessorList

        try:
            with torch.no_grad():
                hooks = LogitsProcessorList([self._pause])
                model.generate(**inputs, max_new_tokens=max_new_tokens, logits_processor=hooks)
            raise RuntimeError("its `generate` ignores logits processors, or ended an answer early")
        except _Ended:
            pass
        except Exception as error:
            self._logits.put(error)

    def _pause(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._logits.put(scores)
        tokens = self._tokens.get()
        if tokens is None:
            raise _Ended
        chosen = torch.tensor(tokens, device=scores.device)[:, None]
        return torch.zeros_like(scores).scatter_(1, chosen, 1)


class GenerateRunner:
    encoder_seconds = 0.0  # `generate` does not set the tower apart

    def __init__(self, model: Any, kernels: Kernels, tp_group: TPGroup) -> None:
        self._model, self._kernels, self._tp_group = model, kernels, tp_group
        self._call: _Call | None = None
        # A model that wraps a decoder may call that one's `generate`.
        for module in model.modules():
            if (settings := getattr(module, "generation_config", None)) is not None:
                module.generation_config = copy.copy(settings)
                vars(module.generation_config).update(_LEFT_TO_THE_ENGINE)

    def execute(self, step: GenerateStep) -> list[SampledToken]:
        if not step.tokens:
            self._end_call()
        if step.inputs is not None:
            inputs = {name: self._on_device(value) for name, value in step.inputs.items()}
            self._call = _Call(self._model, inputs, step.max_new_tokens)
        if self._call is None:
            return []
        logits = self._call.advance(step.tokens)
        if self._tp_group.rank or not step.draws:
            return []
        return sample(logits[list(step.draws)].float(), list(step.draws.values()), self._kernels)

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        self._end_call()
        del self._model
        if self._kernels.device.type == "cuda":
            torch.cuda.empty_cache()

    def _end_call(self) -> None:
        if self._call is not None:
            self._call.end()
            self._call = None

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._on_device(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        dtype = self._kernels.dtype if value.is_floating_point() else None
        return value.to(self._kernels.device, dtype)
