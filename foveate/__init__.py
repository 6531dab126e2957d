"""Foveate: a vision-language inference engine on Ray.

The names here are the public interface. Each is imported on first use, so that the command line
starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foveate.async_llm import AsyncLLM, AsyncLLMEngine
    from foveate.cluster.batch.sink import ResumableSink
    from foveate.cluster.data.pages import split_pages
    from foveate.cluster.data.predictor import LLMImagePredictor
    from foveate.deploy.app import build_app
    from foveate.llm import LLM
    from foveate.models.errors import ModelError
    from foveate.processors.errors import RequestError
    from foveate.processors.media.fetch_image import fetch_image
    from foveate.workers.config.engine_args import AsyncEngineArgs, EngineArgs
    from foveate.workers.config.lora import LoRARequest
    from foveate.workers.config.repetition import RepetitionDetectionParams
    from foveate.workers.config.sampling_params import RequestOutputKind, SamplingParams
    from foveate.workers.config.structured_outputs import StructuredOutputsParams
    from foveate.workers.outputs import CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LLMImagePredictor",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "ResumableSink",
    "SamplingParams",
    "StructuredOutputsParams",
    "build_app",
    "fetch_image",
    "split_pages",
]

_MODULES = {
    "LLM": "llm",
    "AsyncEngineArgs": "workers.config.engine_args",
    "AsyncLLM": "async_llm",
    "AsyncLLMEngine": "async_llm",
    "CompletionOutput": "workers.outputs",
    "EngineArgs": "workers.config.engine_args",
    "LLMImagePredictor": "cluster.data.predictor",
    "LoRARequest": "workers.config.lora",
    "Logprob": "workers.outputs",
    "ModelError": "models.errors",
    "RepetitionDetectionParams": "workers.config.repetition",
    "RequestError": "processors.errors",
    "RequestOutput": "workers.outputs",
    "RequestOutputKind": "workers.config.sampling_params",
    "ResumableSink": "cluster.batch.sink",
    "SamplingParams": "workers.config.sampling_params",
    "StructuredOutputsParams": "workers.config.structured_outputs",
    "build_app": "deploy.app",
    "fetch_image": "processors.media.fetch_image",
    "split_pages": "cluster.data.pages",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'foveate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"foveate.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
