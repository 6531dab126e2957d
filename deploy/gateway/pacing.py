"""Middleware for Serve's proxy, which feeds a burst to the gateway only as fast as it is taken.

Serve spends milliseconds on each request and on each disconnect, and hands all of them to the
gateway in order. After a thousand at once, `/health` and refusals would wait for many seconds.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Callable

from starlette.middleware import Middleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveate.deploy.protocol.errors import ApiError

_BATCH = 16  # requests and disconnects between two pings
_REFILL_SECONDS = 0.25  # below one batch in this time, no ping is needed
_PING_SECONDS = 5
_PING_KEY = "foveate.refusals"  # in the ASGI scope, where no client can set it
_CAPACITY_HEADER = "x-capacity"


def proxy_middleware() -> list[Middleware]:
    """Serve's proxy calls this if RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names it."""
    return [Middleware(BurstPacer)]


def answer_pings(app: ASGIApp, capacity: int, count_refusals: Callable[[int], None]) -> ASGIApp:
    """The gateway's side. `capacity` is the most unfinished requests of all models together."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if _PING_KEY in scope:
            count_refusals(scope[_PING_KEY])
            await Response(None, 204, {_CAPACITY_HEADER: str(capacity)})(scope, receive, send)
        else:
            await app(scope, receive, send)

    return call


class BurstPacer:
    """Passes on a batch of POSTs, then pings the gateway, which answers once it has reached them.

    Other methods never wait. A request that the queues could not hold is refused here.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._credit = _BATCH
        self._refilled_at = 0.0
        self._capacity = math.inf
        self._unfinished = 0  # passed on, and still connected
        self._refusals = 0  # since the last ping
        self._numbers = itertools.count()
        self._arrivals: deque[asyncio.Future[bool]] = deque()
        # Newest first, or each would free a place for a request that is about to be cancelled.
        self._disconnects: list[tuple[int, asyncio.Future[bool]]] = []
        self._pump: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif await self._turn(scope, self._arrivals.append):
            await self._pass_on(scope, receive, send)
        else:
            self._refusals += 1
            message = "The queues are at their max_num_queued_reqs: try again shortly."
            await _respond(ApiError(429, message, code="queue_full"), scope, receive, send)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        number = next(self._numbers)
        has_ended = False
        has_started = False
        unread: list[Message] = []

        def end() -> None:
            nonlocal has_ended
            self._unfinished -= not has_ended
            has_ended = True

        async def paced_receive() -> Message:
            message = unread.pop() if unread else await receive()
            if message["type"] == "http.disconnect" and not has_ended:
                end()
                await self._turn(scope, lambda f: heapq.heappush(self._disconnects, (-number, f)))
            return message

        async def send_and_track(message: Message) -> None:
            nonlocal has_started
            has_started = True
            if message["type"] == "http.response.body" and not message.get("more_body"):
                end()
            await send(message)

        self._unfinished += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):  # only looks whether it left while it waited
                    unread.append(await receive())
            if not unread or unread[0]["type"] != "http.disconnect":
                await self._app(scope, paced_receive, send_and_track)
                if not has_started and not has_ended:  # uvicorn would send a 500 in plain text
                    error = ApiError(503, "The gateway died: try again.", code="gateway_lost")
                    await _respond(error, scope, receive, send)
        finally:
            end()

    async def _turn(self, scope: Scope, enqueue: Callable[[asyncio.Future[bool]], None]) -> bool:
        """Waits until the gateway can take one more message. False for a refused request."""
        if self._pump is None:
            if time.monotonic() > self._refilled_at + _REFILL_SECONDS:
                self._refill()
            if self._credit:
                self._credit -= 1
                return True
            self._pump = asyncio.create_task(self._release_batches(dict(scope)))
        turn: asyncio.Future[bool] = asyncio.Future()
        enqueue(turn)
        return await turn

    def _refill(self) -> None:
        self._credit = _BATCH
        self._refilled_at = time.monotonic()

    async def _release_batches(self, scope: Scope) -> None:
        while self._arrivals or self._disconnects or self._refusals:
            with contextlib.suppress(Exception):  # requests then meet the gateway's failure too
                await asyncio.wait_for(self._ping(scope), _PING_SECONDS)
            self._refill()
            while self._arrivals and self._unfinished + len(self._arrivals) > self._capacity:
                _resolve(self._arrivals.pop(), False)
            while self._credit and self._disconnects:
                self._credit -= _resolve(heapq.heappop(self._disconnects)[1], True)
            # Not in a batch with disconnects, whose places are free only after the next ping.
            if self._credit == _BATCH:
                while self._credit and self._arrivals:
                    self._credit -= _resolve(self._arrivals.popleft(), True)
            await asyncio.sleep(0)  # they go before the next ping
        self._pump = None

    async def _ping(self, like: Scope) -> None:
        unread: list[Message] = [{"type": "http.request", "body": b""}]

        async def receive() -> Message:
            if not unread:
                await asyncio.Event().wait()
            return unread.pop()

        async def send(message: Message) -> None:
            if capacity := dict(message.get("headers", ())).get(_CAPACITY_HEADER.encode()):
                self._capacity = int(capacity)

        scope = {**like, "method": "GET", "headers": [], _PING_KEY: self._refusals}
        self._refusals = 0
        await self._app(scope, receive, send)


def _resolve(turn: asyncio.Future[bool], may_pass: bool) -> bool:
    """Returns False if nobody waits for this turn any more."""
    if turn.done():
        return False
    turn.set_result(may_pass)
    return True


async def _respond(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    await JSONResponse(error.body, error.status, error.headers)(scope, receive, send)
