"""Each replica sends its figures to every gateway.

The gateways do not ask for them, since Serve would count that as load and never scale to zero.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from ray import serve

from foveate.deploy.messages import GATEWAY, RequestId
from foveate.workers.engine.stats import Stats

_CHANGE_SECONDS = 1
_HEARTBEAT_SECONDS = 3
_STALE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class EngineReport:
    model: str
    max_model_len: int
    stats: Stats
    jobs: list[RequestId]  # that it is working on


@dataclass(frozen=True, slots=True)
class GatewayReport:
    held: dict[str, tuple[int, int]]  # requests and bytes, by model
    rejections: dict[str, int]  # by model
    responses: dict[int, int]  # by status


Report = EngineReport | GatewayReport


def own_replica() -> str:
    return str(serve.get_replica_context().replica_id.unique_id)


async def keep_reporting(
    make_report: Callable[[], Report], abandon: Callable[[RequestId], None] = lambda _: None
) -> None:
    """Gateways reply with the jobs that nobody waits for, since Ray can lose a cancellation."""
    sender, application = own_replica(), serve.get_replica_context().app_name
    gateways, last, due = None, None, 0.0
    while True:
        report = make_report()
        if report != last or time.monotonic() > due:
            with contextlib.suppress(Exception):  # a gateway may be starting, or have died
                gateways = gateways or serve.get_deployment_handle(GATEWAY, application)
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    calls = gateways.broadcast("take_report", sender, report)
                    for job in itertools.chain(*await calls.results_async()):
                        abandon(job)
                last, due = report, time.monotonic() + _HEARTBEAT_SECONDS
        await asyncio.sleep(_CHANGE_SECONDS)


class Reports:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, Report]] = {}

    def add(self, sender: str, report: Report) -> None:
        self._latest[sender] = (time.monotonic(), report)

    def current(self) -> dict[str, Report]:
        """By replica. One that has gone silent is gone."""
        oldest = time.monotonic() - _STALE_SECONDS
        self._latest = {name: own for name, own in self._latest.items() if own[0] > oldest}
        return {name: report for name, (_, report) in self._latest.items()}
