"""Fits a server's settings to the machine on which `foveate serve` was typed."""

from pathlib import Path

from foveate.cluster.embedded import check_embedded_gpus
from foveate.cluster.node.resolution import absolute_model_path
from foveate.deploy.app import uses_gpus
from foveate.deploy.config import ServerConfig
from foveate.models.errors import ModelError
from foveate.models.files import resolve_files
from foveate.processors.chat import given_template
from foveate.workers.memory.machine import usable_cores


def with_absolute_paths(config: ServerConfig) -> ServerConfig:
    """A replica has another working directory. A model keeps the name that was typed."""
    models = []
    for model in config.models:
        options = model.options
        paths = {
            name: getattr(options, name) for name in ("download_dir", "allowed_local_media_path")
        }
        absolute = {n: str(Path(path).expanduser().absolute()) for n, path in paths.items() if path}
        template = given_template(options.chat_template)
        models.append(
            model.with_options(
                model=absolute_model_path(options.model), chat_template=template, **absolute
            )
        )
    return config.model_copy(update={"models": models})


def fitted_to_this_machine(config: ServerConfig) -> ServerConfig:
    """Also fetches the models, here where a download has a terminal for its progress."""
    models = []
    for model in config.models:
        try:
            resolve_files(model.options.file_request)
        except ModelError:
            if len(config.models) == 1:
                raise  # among several, its replica fails the same way and the others serve
        if model.max_replicas > 1 and model.options.num_threads is None:
            processes = model.max_replicas * model.options.tensor_parallel_size
            model = model.with_options(num_threads=max(1, usable_cores() // processes))
        models.append(model)
    return config.model_copy(update={"models": models})


def check_gpus(config: ServerConfig) -> None:
    needed = sum(
        model.min_replicas * (model.options.gpu_share or model.options.tensor_parallel_size)
        for model in config.models
        if uses_gpus(model.options)
    )
    check_embedded_gpus(needed)
