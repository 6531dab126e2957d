"""Starts an engine wherever this process is: alone, on a cluster, or inside an actor.

Ray is imported only where it is already in use, or ranks need it.
"""

import sys

from foveate.models.files import resolve_files
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import EngineBuilder
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.startup import make_builder, start_local_engine


def start_engine(options: EngineOptions) -> LLMEngine:
    if options.tensor_parallel_size == 1 and not _is_on_ray():
        return start_local_engine(options)
    from foveate.cluster.ray_engine import start_on_ray

    return start_on_ray(options)


def make_builder_here(options: EngineOptions) -> EngineBuilder:
    """Fetches no weights."""
    if not _is_on_ray():
        return make_builder(options, resolve_files)[0]
    from foveate.cluster.ray_engine import make_builder_on_ray

    return make_builder_on_ray(options)


def _is_on_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())
