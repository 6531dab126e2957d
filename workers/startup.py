"""Starts an engine from its options. Checks that need no weights run before the download."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from foveate.models.errors import ModelError, UnsupportedVariantError
from foveate.models.files import FileRequest, ModelFiles, resolve_files
from foveate.models.loading.adapter import base_model_errors, largest_rank
from foveate.models.loading.quantization.registry import find_quant_format
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import EngineBuilder, NativeEngineBuilder, open_checkpoint
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.hf_backend.builder import TransformersEngineBuilder
from foveate.workers.hf_backend.tower import TowerEngineBuilder
from foveate.workers.loading import RankInfo, load_runner
from foveate.workers.memory.devices import choose_device

logger = logging.getLogger(__name__)

Resolve = Callable[[FileRequest], ModelFiles]
T = TypeVar("T")


def with_backend(
    options: EngineOptions, resolve: Resolve, make: Callable[[EngineOptions, ModelFiles], T]
) -> T:
    """Calls `make` with the model's small files.

    model_impl="auto" tries the native family, then transformers' tower with our decoder, then
    transformers' whole model. `make` gets options that name the backend, unless it is native.
    """
    files = resolve(replace(options.file_request, weights=False))
    if files.base_model:
        with base_model_errors(options.model, files.base_model.name):
            find_quant_format(open_checkpoint(options, files).config)  # QLoRA's is bitsandbytes
    options = _with_lora_slots(options, files, resolve)
    lacks = ""  # what the native family lacks, if there is one
    if files.native or options.model_impl != "auto":
        try:
            return make(options, files)
        except UnsupportedVariantError as error:
            if options.model_impl != "auto":
                raise UnsupportedVariantError(f"{error} Try model_impl='transformers'.") from None
            lacks = f"{error} "
        request = replace(options.file_request, weights=False, commits=files.commits)
        with _explained_by(lacks):
            files = resolve(replace(request, model_impl="transformers"))
    try:
        with_tower = replace(options, model_impl="transformers_tower")
        made = make(with_tower, replace(files, transformers_tower=True))
    except ModelError as error:
        reasons = f"{lacks}{error}"
    else:
        if lacks:
            logger.warning("%stransformers' processor and tower are used instead.", lacks)
        return made
    with _explained_by(lacks):
        made = make(replace(options, model_impl="transformers"), files)
    logger.warning("%s The transformers backend is used instead.", reasons)
    return made


def _with_lora_slots(options: EngineOptions, files: ModelFiles, resolve: Resolve) -> EngineOptions:
    """Fetches the adapters that are known at the start. The default rank covers them."""
    paths = (options.lora_modules or {}).values()
    folders = [resolve(options.adapter_request(path)).folder for path in paths]
    ranks = [largest_rank(folder) for folder in (*folders, files.adapter) if folder]
    if not ranks:
        return options
    config = options.lora_config
    slots = (config.slots if config else 0) + (files.adapter is not None)
    return replace(
        options,
        enable_lora=True,
        max_loras=options.max_loras or slots,
        max_lora_rank=options.max_lora_rank or max(config.max_rank if config else 1, *ranks),
    )


@contextlib.contextmanager
def _explained_by(native_error: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if not native_error:
            raise
        raise ModelError(f"{native_error}The transformers backend failed too: {error}") from error


def make_builder(options: EngineOptions, resolve: Resolve) -> EngineBuilder:
    """Fetches everything but the weights, so that bad options fail before a long download."""
    builder = with_backend(options, resolve, _builder_for)
    builder.resolve = resolve
    return builder


def _builder_for(options: EngineOptions, files: ModelFiles) -> EngineBuilder:
    if files.native:
        return NativeEngineBuilder(options, files)
    builder_class = TowerEngineBuilder if files.transformers_tower else TransformersEngineBuilder
    return builder_class(options, files)


def fetch_if_it_fits(options: EngineOptions, resolve: Resolve) -> EngineBuilder:
    """Also fetches the weights, if the model fits this machine."""
    builder = make_builder(options, resolve)
    if not builder.files.has_weights:
        builder.plan_here()  # loading plans again, with the memory that is free then
        request = builder.options.file_request  # which names the backend that was chosen
        builder.files = resolve(replace(request, commits=builder.files.commits))
    return builder


def start_local_engine(
    options: EngineOptions, resolve: Resolve = resolve_files, on_ray: bool = False
) -> LLMEngine:
    """An engine whose model runs in this process."""
    choose_device(options)
    builder = fetch_if_it_fits(options, resolve)
    runner, loaded = load_runner(builder.options, builder.files, RankInfo(on_ray=on_ray))
    logger.info(
        "%s runs on %s in %s, with %s kernels.",
        options.model,
        loaded.device_type,
        loaded.dtype,
        loaded.kernels,
    )
    return builder.build(runner, [loaded])
