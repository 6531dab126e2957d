"""Ends the requests that outlast a shutdown with an error that their clients can read."""

import asyncio

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveate.deploy.gateway.routes import json_response, sse_ending
from foveate.deploy.protocol.errors import ApiError

_MESSAGE = "The server shut down before this answer was finished: try again."


class RequestCutoff:
    """ASGI middleware, so that it reaches a request in any stage, from upload to stream."""

    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()

    def cut_off_all(self) -> None:
        while self._timeouts:
            self._timeouts.pop().reschedule(0)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            has_started = False
            has_ended = False

            async def send_and_track(message: Message) -> None:
                nonlocal has_started, has_ended
                has_started = True
                has_ended = message["type"] == "http.response.body" and not message.get("more_body")
                await send(message)

            if scope["type"] != "http":
                return await app(scope, receive, send)
            state = Request(scope).state
            try:
                async with asyncio.timeout(None) as timeout:
                    self._timeouts.add(timeout)
                    await app(scope, receive, send_and_track)
            except TimeoutError:
                if not timeout.expired():
                    raise
                error = ApiError(503, _MESSAGE, code="shutting_down")
                if not has_started:
                    response = json_response(error.body, error.status, error.headers)
                    await response(scope, receive, send)
                elif not has_ended:  # only event streams are sent in parts
                    ending = sse_ending([state.reply.error_chunk(error)])
                    await send({"type": "http.response.body", "body": ending})
            finally:
                self._timeouts.discard(timeout)

        return call
