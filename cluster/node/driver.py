"""The node driver: one actor on each node, which downloads files and code and spawns workers.

The driver is detached, so it outlives the engine that created it. Its work for an engine belongs
to a lease, which ends when that engine closes or its process dies.
"""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from foveate.cluster.node.env_vars import ForwardedEnv, only_forwarded, without_forwarded
from foveate.cluster.node.subprocess_call import call_in_subprocess
from foveate.cluster.node.worker import Worker

_IDLE_SECONDS = 10  # long enough for replicas that start one after another to reuse the driver


@dataclass(slots=True, repr=False)  # the token stays out of logs
class _Lease:
    env: dict[str, str]
    owner_monitor: asyncio.Task[None]
    subprocess_calls: set[asyncio.Task[bytes]] = field(default_factory=set)
    workers: list[Any] = field(default_factory=list)
    group: PlacementGroup | None = None


def worker_runtime_env(env_vars: Mapping[str, str], modules: Path | None) -> dict[str, Any]:
    """The engine's `env_vars`, plus a path from which a worker imports `transformers_modules`."""
    env = without_forwarded(env_vars)
    if modules is not None:
        # Ray expands ${PYTHONPATH} on the node. A bare value would replace the node's path.
        rest = env.get("PYTHONPATH", "${PYTHONPATH}" if "PYTHONPATH" in os.environ else "")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(modules), rest]))
        env["HF_MODULES_CACHE"] = str(modules)
    return {"env_vars": env} if env else {}


class NodeDriver:
    def __init__(self) -> None:
        # Variables in the creator's runtime env belong to that engine, and not to the node.
        from_creator = ray.get_runtime_context().runtime_env.get("env_vars") or {}
        self._node_env = only_forwarded(
            {name: value for name, value in os.environ.items() if name not in from_creator}
        )
        self._leases: dict[str, _Lease] = {}
        self._lease_ended: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._idle_timer = asyncio.ensure_future(self._exit_when_idle())

    async def hold(self, lease_id: str) -> None:
        """Returns when the lease ends. Ray fails this call's ObjectRef if the engine dies."""
        await self._lease_ended[lease_id].wait()

    async def open(self, lease_id: str, hold_ref: list[Any], env: ForwardedEnv) -> bool:
        """Opens a lease. Returns False if the driver is exiting and the caller needs a new one.

        `hold_ref` is the result of `hold`, in a list so that Ray does not wait for it.
        """
        if self._idle_timer.done() and not self._idle_timer.cancelled():  # it has expired
            return False
        self._idle_timer.cancel()
        monitor = asyncio.create_task(self._release_when_owner_dies(lease_id, hold_ref[0]))
        self._leases[lease_id] = _Lease(env.merged_with(self._node_env), monitor)
        return True

    async def run(self, lease_id: str, call: bytes) -> bytes:
        lease = self._leases[lease_id]
        task = asyncio.create_task(
            call_in_subprocess(call, without_forwarded(os.environ) | lease.env)
        )
        lease.subprocess_calls.add(task)
        task.add_done_callback(lease.subprocess_calls.discard)
        return await task

    async def reserve(self, lease_id: str, bundles: list[dict[str, float]]) -> PlacementGroup:
        """Creates a placement group that ends with the lease or the node.

        A group that the engine created would outlive the engine.
        """
        lease = self._leases[lease_id]
        lease.group = ray.util.placement_group(bundles, strategy="PACK")
        return lease.group

    async def spawn(
        self,
        lease_id: str,
        env_vars: Mapping[str, str],
        modules: Path | None,
        actor_options: Mapping[str, Any],
    ) -> Any:
        lease = self._leases[lease_id]
        env = lease.env | ({"HF_MODULES_CACHE": str(modules)} if modules else {})
        defaults = {"num_cpus": 0, "runtime_env": worker_runtime_env(env_vars, modules)}
        lease.workers.append(ray.remote(Worker).options(**defaults, **actor_options).remote(env))
        return lease.workers[-1]

    async def kill_workers(self, lease_id: str) -> None:
        workers = self._leases[lease_id].workers if lease_id in self._leases else []
        while workers:
            ray.kill(workers.pop())

    async def release(self, lease_id: str) -> None:
        await self.kill_workers(lease_id)
        if (lease := self._leases.pop(lease_id, None)) is None:
            return
        for task in lease.subprocess_calls:
            task.cancel()
        if lease.group is not None:
            ray.util.remove_placement_group(lease.group)
        self._lease_ended[lease_id].set()
        if not self._leases:
            self._idle_timer = asyncio.create_task(self._exit_when_idle())

    async def _release_when_owner_dies(self, lease_id: str, hold_ref: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):  # Ray fails an object whose owner died
            await hold_ref
        await self.release(lease_id)
        del self._lease_ended[lease_id]

    async def _exit_when_idle(self) -> None:
        """An idle actor would keep its node from scaling down."""
        await asyncio.sleep(_IDLE_SECONDS)
        ray.kill(ray.get_runtime_context().current_actor)
