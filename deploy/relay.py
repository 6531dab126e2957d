"""Carries the deltas of many streams from a replica to the gateways in one call.

Each item of a Serve stream costs both processes about a millisecond, whatever its size. A request's
own stream still carries its first and last delta, its errors, and whatever the relay could not.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from ray import serve

from foveate.deploy.messages import GATEWAY, OutputDelta, RequestId

Deltas = list[tuple[RequestId, OutputDelta]]
# Returns the number of open streams of each gateway that was reached, by its id.
Broadcast = Callable[[Deltas], Awaitable[dict[str, int]]]

_TIMEOUT_SECONDS = 3


def broadcast_to_gateways() -> Broadcast:
    application = serve.get_replica_context().app_name
    gateways: Any = None  # they may start after the replica

    async def broadcast(deltas: Deltas) -> dict[str, int]:
        nonlocal gateways
        gateways = gateways or serve.get_deployment_handle(GATEWAY, application)
        return dict(await gateways.broadcast("receive_deltas", deltas).results_async())

    return broadcast


class DeltaSender:
    """The replica's side. Deltas that come during a call go together in the next."""

    def __init__(self, broadcast: Broadcast) -> None:
        self.gateway_streams = 0  # of the busiest gateway at the last call, with all its replicas
        self._broadcast = broadcast
        self._unsent: list[tuple[RequestId, OutputDelta, asyncio.Future[bool]]] = []
        # Not a request's context, or Serve would cancel the call together with that request.
        self._context = contextvars.copy_context()
        self._task: asyncio.Task[None] | None = None

    async def send(self, request_id: RequestId, delta: OutputDelta) -> bool:
        """False if the delta may not have arrived."""
        arrived: asyncio.Future[bool] = asyncio.Future()
        self._unsent.append((request_id, delta, arrived))
        if self._task is None:
            self._task = asyncio.create_task(self._send_all(), context=self._context)
        return await arrived

    async def _send_all(self) -> None:
        while batch := self._unsent:
            self._unsent = []
            deltas = [(request_id, delta) for request_id, delta, _ in batch]
            reached: dict[str, int] = {}
            with contextlib.suppress(Exception):  # a gateway may have died
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    reached = await self._broadcast(deltas)
            self.gateway_streams = max(reached.values(), default=0)
            for request_id, _, arrived in batch:
                if not arrived.done():
                    arrived.set_result(request_id.gateway in reached)
        self._task = None


class DeltaReceiver:
    """The gateway's side."""

    def __init__(self) -> None:
        self._streams: dict[RequestId, Callable[[OutputDelta], None]] = {}

    def receive(self, deltas: Deltas) -> int:
        """Ignores the deltas of unknown requests. Returns the number of open streams."""
        for request_id, delta in deltas:
            if add := self._streams.get(request_id):
                add(delta)
        return len(self._streams)

    async def merged(
        self, request_id: RequestId, own: AsyncGenerator[OutputDelta, None]
    ) -> AsyncGenerator[OutputDelta, None]:
        """Yields a request's own deltas and the relayed ones, each once and in order."""
        unread: dict[int, OutputDelta] = {}  # by number
        number: int | None = None  # the next to yield
        changed = asyncio.Event()

        def add(delta: OutputDelta) -> None:
            unread[delta.number] = delta
            changed.set()

        async def read_own() -> None:
            nonlocal number
            async for delta in own:
                number = delta.number if number is None else number
                add(delta)

        def on_done(done: asyncio.Task[None]) -> None:
            changed.set()
            if not done.cancelled():
                done.exception()  # or asyncio logs the error of a stream whose client has gone

        self._streams[request_id] = add
        reader = asyncio.create_task(read_own())
        reader.add_done_callback(on_done)
        try:
            while not reader.done() or number in unread:
                if number is not None and number in unread:
                    number += 1
                    yield unread.pop(number - 1)
                else:
                    changed.clear()
                    await changed.wait()
            reader.result()
        finally:
            del self._streams[request_id]
            reader.cancel()
