"""A Ray of our own, for a user who named no cluster: on loopback, and contacting nothing."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

_QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this works on Linux too. Without it Ray listens on the LAN address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would upload the working directory and build a second environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextlib.contextmanager
def quiet_ray() -> Iterator[None]:
    """Ray nodes that are started within this stay on loopback and make no outside request."""
    os.environ.update(_QUIET_ENVIRONMENT)
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # its C++ notes land on our terminal
    from ray._private import node, ray_constants

    # Ray reads these on import, which may have happened already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    # The API server asks the clouds' metadata addresses where it runs, before it looks at the
    # opt-out, and even with no dashboard. Core, Data and Serve all work without it.
    with mock.patch.object(node.Node, "start_api_server"):
        yield


def start_embedded_ray(**resources: Any) -> None:
    with quiet_ray():
        import ray

        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            **resources,
        )
