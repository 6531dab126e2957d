"""Values, such as a model's commit, that all engines of a Ray job or Serve deployment share."""

import sys
import uuid

import ray

from foveate.cluster.node.client import NAMESPACE
from foveate.cluster.ray_compat import kv_get, kv_put, kv_setdefault


class Pins:
    """Pins end with their scope, or a cluster would never see a branch's new commits."""

    def __init__(self) -> None:
        self._scope = _serve_scope() or ray.get_runtime_context().get_job_id()

    def setdefault(self, key: str, value: str | None) -> str | None:
        """Returns the first value that was given for the key."""
        return kv_setdefault(NAMESPACE, _encode(f"{self._scope}:{key}"), value)


def _serve_scope() -> str | None:
    """In a Serve replica, an id that changes when its deployment is deployed anew.

    The job's id does not: all replicas belong to the job that started Serve's controller.
    """
    if "ray.serve" not in sys.modules:
        return None
    from ray import serve
    from ray.serve.exceptions import RayServeException

    try:
        replica = serve.get_replica_context()
    except RayServeException:
        return None
    name = f"serve:{replica.app_name}:{replica.deployment}"
    version = f"{name}:{replica.code_version}:"
    if (application := serve.status().applications.get(replica.app_name)) is None:
        return version  # it is being deleted
    # A config that is deleted and applied again has the same code version, but a new time. So has
    # one that is applied over running replicas, which Serve keeps: new replicas must match those.
    deployment = application.deployments.get(replica.deployment)
    is_running = deployment is not None and any(
        state == "RUNNING" and count for state, count in deployment.replica_states.items()
    )
    latest = kv_get(NAMESPACE, _encode(name)) or ""
    proposed = latest if is_running and latest.startswith(version) else version + uuid.uuid4().hex
    key = _encode(f"{version}{application.last_deployed_time_s}")
    scope = kv_setdefault(NAMESPACE, key, proposed) or proposed
    kv_put(NAMESPACE, _encode(name), scope)
    return scope


def _encode(key: str) -> bytes:
    return key.encode(errors="backslashreplace")
