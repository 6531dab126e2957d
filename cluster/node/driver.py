"""The node driver: one actor a node, which fetches files and code and then spawns the workers.

It is detached, so it outlives the engine that happened to create it. What it does for an engine
hangs on a lease, which ends when that engine closes or its process dies.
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
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from foveate.cluster.node.env_vars import ForwardedEnv, is_setting, with_settings
from foveate.cluster.node.subprocess_call import call_in_subprocess
from foveate.cluster.node.worker import Worker

_IDLE_SECONDS = 10  # so that replicas which start one after another find it there


@dataclass(slots=True)
class _Lease:
    settings: dict[str, str] = field(repr=False)
    watch: asyncio.Task[None]
    errands: set[asyncio.Task[bytes]] = field(default_factory=set)
    workers: list[Any] = field(default_factory=list)
    group: PlacementGroup | None = None


def worker_runtime_env(stated: Mapping[str, str], modules: Path | None) -> dict[str, Any]:
    """The engine's own variables, and a way to import `transformers_modules` from the start."""
    variables = {name: value for name, value in stated.items() if not is_setting(name)}
    if modules is not None:
        # Ray expands this on the node. A bare value would replace the node's own path.
        rest = variables.get("PYTHONPATH", "${PYTHONPATH}" * ("PYTHONPATH" in os.environ))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(modules), rest]))
        variables["HF_MODULES_CACHE"] = str(modules)
    return {"env_vars": variables} if variables else {}


class NodeDriver:
    def __init__(self) -> None:
        # What came with its creator's runtime env is that engine's, and not the node's.
        foreign = ray.get_runtime_context().runtime_env.get("env_vars") or {}
        self._own = {n: v for n, v in os.environ.items() if is_setting(n) and n not in foreign}
        self._leases: dict[str, _Lease] = {}
        self._ended: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._leaving = False
        self._departure = asyncio.ensure_future(self._leave_when_idle())

    async def hold(self, lease: str) -> None:
        """Its result is pending for as long as the lease lasts, and is owned by the engine."""
        await self._ended[lease].wait()

    async def open(self, lease: str, held: list[Any], settings: ForwardedEnv) -> bool:
        """`held` wraps the result of `hold`. False means: ask again, for a new driver."""
        if self._leaving:
            return False
        self._departure.cancel()
        watch = asyncio.create_task(self._release_on_death(lease, held[0]))
        self._leases[lease] = _Lease(settings.on_node(self._own), watch)
        return True

    async def run(self, lease: str, call: bytes) -> bytes:
        own = self._leases[lease]
        errand = asyncio.create_task(
            call_in_subprocess(call, with_settings(os.environ, own.settings))
        )
        own.errands.add(errand)
        errand.add_done_callback(own.errands.discard)
        return await errand

    async def reserve(self, lease: str, bundles: list[dict[str, float]]) -> PlacementGroup:
        """A group that the engine made would outlive it. This one goes with the lease or node."""
        own = self._leases[lease]
        own.group = ray.util.placement_group(bundles, strategy="PACK")
        return own.group

    async def spawn(
        self, lease: str, stated: Mapping[str, str], modules: Path | None, place: Mapping[str, Any]
    ) -> Any:
        own = self._leases[lease]
        settings = own.settings | ({"HF_MODULES_CACHE": str(modules)} if modules else {})
        options = {"num_cpus": 0, "runtime_env": worker_runtime_env(stated, modules), **place}
        own.workers.append(ray.remote(Worker).options(**options).remote(settings))
        return own.workers[-1]

    async def kill_workers(self, lease: str) -> None:
        workers = self._leases[lease].workers if lease in self._leases else []
        while workers:
            ray.kill(workers.pop())

    async def release(self, lease: str) -> None:
        await self.kill_workers(lease)
        if (own := self._leases.pop(lease, None)) is None:
            return
        for errand in own.errands:
            errand.cancel()
        if own.group is not None:
            ray.util.remove_placement_group(own.group)
        self._ended[lease].set()
        if not self._leases:
            self._departure = asyncio.create_task(self._leave_when_idle())

    async def _release_on_death(self, lease: str, held: Any) -> None:
        with contextlib.suppress(RayError):  # Ray fails an object whose owner has died
            await held
        await self.release(lease)
        del self._ended[lease]

    async def _leave_when_idle(self) -> None:
        """An actor would keep its node from scaling down."""
        await asyncio.sleep(_IDLE_SECONDS)
        self._leaving = True
        ray.kill(ray.get_runtime_context().current_actor)
