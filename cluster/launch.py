"""Starts an engine wherever this process is: alone, on a cluster, or inside an actor.

Ray is imported only where it is already in use, or ranks need it.
"""

import sys

from foveate.models.files import resolve_files
from foveate.workers.blueprint import Blueprint
from foveate.workers.engine import ThreadedEngine
from foveate.workers.options import EngineOptions
from foveate.workers.startup import draw_blueprint, start_local_engine


def start_engine(options: EngineOptions) -> ThreadedEngine:
    if options.tensor_parallel_size == 1 and not _is_on_ray():
        return start_local_engine(options)
    from foveate.cluster.on_ray import start_on_ray

    return start_on_ray(options)


def draw_blueprint_here(options: EngineOptions) -> Blueprint:
    """Fetches no weights."""
    if not _is_on_ray():
        return draw_blueprint(options, resolve_files)[0]
    from foveate.cluster.on_ray import draw_on_ray

    return draw_on_ray(options)


def _is_on_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())
