"""The statistics that every replica and gateway pushes to every gateway.

Gateways do not poll, since Serve would count the calls as load and never scale to zero.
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

_POLL_SECONDS = 1
_HEARTBEAT_SECONDS = 3
STALE_SECONDS = 10  # after this, a gateway drops a replica's last report


@dataclass(frozen=True, slots=True)
class EngineReport:
    model: str
    max_model_len: int
    stats: Stats
    unfinished: list[RequestId]


@dataclass(frozen=True, slots=True)
class GatewayReport:
    """Each field is a metric, with a value for each label. `prometheus.py` describes them."""

    queued_requests: dict[str, int]
    queued_bytes: dict[str, int]
    admission_rejections: dict[str, int]
    http_responses: dict[int, int]


Report = EngineReport | GatewayReport


async def report_forever(
    make_report: Callable[[], Report], abort: Callable[[RequestId], None] = lambda _: None
) -> None:
    """Sends a report whenever it changes, and as a heartbeat.

    Ray can lose a cancellation, so gateways reply with the requests that no client waits for.
    """
    context = serve.get_replica_context()
    gateways = None
    last_sent = None
    next_heartbeat = 0.0
    while True:
        report = make_report()
        if report != last_sent or time.monotonic() > next_heartbeat:
            with contextlib.suppress(Exception):  # a gateway may be starting, or have died
                gateways = gateways or serve.get_deployment_handle(GATEWAY, context.app_name)
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    calls = gateways.broadcast(
                        "receive_report", context.replica_id.unique_id, report
                    )
                    for request_id in itertools.chain(*await calls.results_async()):
                        abort(request_id)
                last_sent = report
                next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
        await asyncio.sleep(_POLL_SECONDS)
