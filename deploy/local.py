"""Adapts the server's config to the machine that runs `foveate serve`."""

from dataclasses import replace
from pathlib import Path

from foveate.cluster.node.resolution import with_absolute_models
from foveate.deploy.app import uses_gpus
from foveate.deploy.config import ServedModelConfig, ServerConfig
from foveate.models.files import resolve_files
from foveate.processors.chat.template import given_template
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.machine import usable_cores


def with_absolute_paths(config: ServerConfig) -> ServerConfig:
    """Replicas have another working directory. Each model keeps the name that the user gave."""
    return config.model_copy(update={"models": [*map(_with_absolute_paths, config.models)]})


def _with_absolute_paths(model: ServedModelConfig) -> ServedModelConfig:
    folders = {
        name: str(Path(path).expanduser().absolute())
        for name in ("download_dir", "allowed_local_media_path")
        if (path := getattr(model.options, name))
    }
    options = with_absolute_models(model.options)
    return model.with_options(
        model=options.model,
        lora_modules=options.lora_modules,
        chat_template=given_template(model.options.chat_template),
        **folders,
    )


def fitted_to_this_machine(config: ServerConfig) -> ServerConfig:
    """Divides the cores among replicas. Also downloads the models, to show a progress bar."""
    models = []
    for model in config.models:
        try:
            _download(model.options)
        except ValueError:
            if len(config.models) == 1:
                raise  # with several models, only this one's replica fails, and the rest serve
        sets_threads = model.options.num_threads is not None or model.num_cpus >= 2
        if model.max_replicas > 1 and not sets_threads:
            processes = model.max_replicas * model.options.tensor_parallel_size
            model = model.with_options(num_threads=max(1, usable_cores() // processes))
        models.append(model)
    return config.model_copy(update={"models": models})


def _download(options: EngineOptions) -> None:
    """Checks the configs first, so that a model that cannot run costs no long download."""
    files = resolve_files(replace(options.file_request, weights=False))
    if files.has_weights:
        return
    if files.commits:  # something comes from the hub
        from foveate.workers.startup import make_builder  # slow: it imports torch

        options = make_builder(options, resolve_files).options
    resolve_files(replace(options.file_request, commits=files.commits))


def gpus_needed(config: ServerConfig) -> float:
    return sum(
        model.min_replicas * (model.options.gpu_share or model.options.tensor_parallel_size)
        for model in config.models
        if uses_gpus(model.options)
    )
