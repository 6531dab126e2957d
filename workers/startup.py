"""From options to a running engine. Whatever can be checked without weights is checked first."""

import logging
from collections.abc import Callable
from dataclasses import replace

from foveate.models.files import FileRequest, ModelFiles, resolve_files
from foveate.workers.blueprint import Blueprint, NativeBlueprint
from foveate.workers.devices import choose_device
from foveate.workers.engine import ThreadedEngine
from foveate.workers.generate_blueprint import TransformersBlueprint
from foveate.workers.loading import Seat, load_runner
from foveate.workers.options import EngineOptions

logger = logging.getLogger(__name__)

Resolve = Callable[[FileRequest], ModelFiles]


def draw_blueprint(options: EngineOptions, resolve: Resolve) -> tuple[Blueprint, ModelFiles]:
    """Fetches all but the weights, and so spares the user a download that could not be used."""
    files = resolve(replace(options.file_request, weights=False))
    return (NativeBlueprint if files.native else TransformersBlueprint)(options, files), files


def fetch_if_it_fits(options: EngineOptions, resolve: Resolve) -> tuple[Blueprint, ModelFiles]:
    """With the weights, for a model that is to run on this machine."""
    blueprint, files = draw_blueprint(options, resolve)
    if files.has_weights:
        return blueprint, files
    blueprint.plan_here()  # loading plans again, with what is free then
    return blueprint, resolve(replace(options.file_request, commits=files.commits))


def start_local_engine(
    options: EngineOptions, resolve: Resolve = resolve_files, on_ray: bool = False
) -> ThreadedEngine:
    """An engine whose model runs in this process."""
    choose_device(options)
    blueprint, files = fetch_if_it_fits(options, resolve)
    runner, loaded = load_runner(options, files, Seat(on_ray=on_ray))
    logger.info(
        "%s runs on %s in %s, with %s kernels.",
        options.model,
        loaded.device_type,
        loaded.dtype,
        loaded.kernels,
    )
    return blueprint.engine(runner, [loaded])
