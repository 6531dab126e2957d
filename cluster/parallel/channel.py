"""The connection over which a rank gets its steps.

An actor call costs milliseconds. A torch.distributed group is as quick as a socket, but a wait on
it cannot be ended, times out while the engine is idle, and does not say which peer failed or why.
"""

import contextlib
import hmac
import os
import socket
from multiprocessing.connection import Connection

Address = tuple[str, int]
_GREETING_SECONDS = 30


def listen(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


class Channel(Connection):
    """Carries pickles, so it opens only for the secret that came through Ray."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Some networks forget a connection that is idle.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        super().__init__(os.dup(connected.fileno()))
        self._socket = connected

    @classmethod
    def connect(cls, address: Address, secret: bytes) -> "Channel":
        connected = socket.create_connection(address, _GREETING_SECONDS)
        connected.sendall(secret)
        return cls(connected)

    @classmethod
    def accept(cls, listener: socket.socket, secret: bytes) -> "Channel":
        with listener:
            while True:
                connected, _ = listener.accept()
                with contextlib.suppress(OSError):
                    connected.settimeout(_GREETING_SECONDS)
                    with connected.makefile("rb", buffering=0) as stream:
                        greeting = b"".join(stream.read(1) or b"" for _ in secret)
                    if hmac.compare_digest(greeting, secret):
                        return cls(connected)
                connected.close()

    def cut(self) -> None:
        """From any thread: ends a send or a receive that is under way."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        super().close()
