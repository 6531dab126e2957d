"""Runs transformers' `generate` a step at a time, so that our sampler chooses every token.

`generate` is the only entry point that works for every model. It runs in a separate thread, and
pauses in a logits processor until the engine sends the tokens to force.
"""

import copy
import queue
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from foveate.models.hf_backend.tower_inputs import on_device
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device
from foveate.models.parallel import TPGroup
from foveate.workers.config.generation_config import ENGINE_KEYS
from foveate.workers.executor import Executor, StepOutput
from foveate.workers.sampling.metadata import SamplerOutput, SamplingMetadata
from foveate.workers.sampling.sampler import Sampler

# The engine samples and stops sequences itself, so `generate` has to hand over unchanged logits.
_OVERRIDES = dict.fromkeys(ENGINE_KEYS) | {"do_sample": False, "num_beams": 1}


@dataclass(slots=True, kw_only=True)
class GenerateStep:
    """Starts a batch (`inputs`), continues it (`token_ids`), or with neither ends it."""

    inputs: Mapping[str, Any] | None = None
    max_new_tokens: int = 0
    token_ids: list[int] = field(default_factory=list)  # each row's token of the previous step
    sampled_rows: list[int] = field(default_factory=list)
    sampling: SamplingMetadata = field(default_factory=SamplingMetadata)

    def for_rank(self, rank: int, size: int) -> Self:
        return self


class _StopGenerate(BaseException):
    """Unwinds `generate`. Not an Exception, which a model's own code might catch."""


class _GenerateCall:
    """One running call of `generate`, with its thread."""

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
        except _StopGenerate:
            pass
        except Exception as error:
            self._logits.put(error)

    def _pause(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._logits.put(scores)
        tokens = self._tokens.get()
        if tokens is None:
            raise _StopGenerate
        chosen = torch.tensor(tokens, device=scores.device)[:, None]
        return torch.zeros_like(scores).scatter_(1, chosen, 1)


class GenerateRunner(Executor):
    def __init__(self, model: Any, kernels: Kernels, tp_group: TPGroup) -> None:
        self._model = model
        self._kernels = kernels
        self._tp_group = tp_group
        self._sampler = Sampler(kernels)
        self._call: _GenerateCall | None = None
        self._samples = SamplerOutput()
        # A model that wraps a decoder may call the decoder's `generate`.
        for module in model.modules():
            if (settings := getattr(module, "generation_config", None)) is not None:
                module.generation_config = copy.copy(settings)
                vars(module.generation_config).update(_OVERRIDES)

    def launch(self, step: GenerateStep) -> None:
        self._samples = SamplerOutput()
        if not step.token_ids:
            self._end_call()
        if step.inputs is not None:
            inputs = on_device(step.inputs, self._kernels.device, self._kernels.dtype)
            self._call = _GenerateCall(self._model, inputs, step.max_new_tokens)
        if self._call is None:
            return
        logits = self._call.advance(step.token_ids)
        if step.sampled_rows and self._tp_group.rank == 0:
            with current_device(logits.device):
                rows = logits[step.sampled_rows].float()
                self._samples = self._sampler.sample(rows, step.sampling).wait()

    def collect(self) -> StepOutput:
        return StepOutput(self._samples)  # `generate` does not time the tower separately

    def close(self) -> None:
        self._end_call()
        del self._model
        torch.cuda.empty_cache()  # does nothing if CUDA was never used

    def _end_call(self) -> None:
        if self._call is not None:
            self._call.end()
            self._call = None
