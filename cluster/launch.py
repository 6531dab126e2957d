"""Starts an engine from any process: a plain script, a Ray driver or an actor.

Ray is imported only if it is already initialized, or if tensor parallelism needs it.
"""

from foveate.cluster.embedded import is_ray_initialized
from foveate.models.files import resolve_files
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import EngineBuilder
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.startup import make_builder, start_local_engine


def start_engine(options: EngineOptions) -> LLMEngine:
    if options.tensor_parallel_size == 1 and not is_ray_initialized():
        return start_local_engine(options)
    from foveate.cluster.ray_engine import start_on_ray

    return start_on_ray(options)


def make_builder_here(options: EngineOptions) -> EngineBuilder:
    """Resolves the model's config and processor in this process, and downloads no weights."""
    if not is_ray_initialized():
        return make_builder(options, resolve_files)
    from foveate.cluster.ray_engine import make_builder_on_ray

    return make_builder_on_ray(options)
