"""Ends a request whose client has gone, also when Serve does not cancel it."""

import asyncio
import contextlib

from ray.exceptions import TaskCancelledError
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def end_on_disconnect(app: ASGIApp) -> ASGIApp:
    """ASGI middleware. Serve's proxy cancels a request on a disconnect, but a dead proxy cannot."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        watcher: asyncio.Task[None] | None = None

        async def watch() -> None:
            with contextlib.suppress(Exception):  # the proxy has died
                await receive()  # after the body, the only message is a disconnect
            timeout.reschedule(0)

        async def receive_body() -> Message:
            nonlocal watcher
            if watcher is not None:
                await asyncio.Event().wait()  # the watcher ends this wait with the request
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                watcher = asyncio.create_task(watch())
            return message

        try:
            async with asyncio.timeout(None) as timeout:
                try:
                    await app(scope, receive_body, send)
                finally:
                    if watcher is not None:
                        watcher.cancel()
        except TimeoutError:
            if not timeout.expired():
                raise
        except TaskCancelledError:  # Serve may cancel a request's calls before its task
            raise asyncio.CancelledError from None

    return call
