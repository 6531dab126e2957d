"""Starts an engine wherever this process is: alone, on a cluster, or inside an actor.

Ray is imported only where it is already in use, or ranks need it.
"""

import sys

from foveate.workers.engine import Engine
from foveate.workers.options import EngineOptions
from foveate.workers.startup import start_local_engine


def start_engine(options: EngineOptions) -> Engine:
    on_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if options.tensor_parallel_size == 1 and not on_ray:
        return start_local_engine(options)
    from foveate.cluster.on_ray import start_on_ray

    return start_on_ray(options)
