"""The TCP connection that carries steps from the engine to a rank.

An actor call costs milliseconds. A torch.distributed group is as fast as a socket, but a wait on
it cannot be cancelled, times out while the engine is idle, and does not report which peer failed.
"""

import contextlib
import hmac
import os
import socket
from multiprocessing.connection import Connection

Address = tuple[str, int]
_HANDSHAKE_SECONDS = 30


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


class Channel(Connection):
    """Carries pickles, so a peer must first send the secret that was shared through Ray."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Some networks drop idle connections.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        super().__init__(os.dup(connected.fileno()))
        self._socket = connected

    @classmethod
    def connect(cls, address: Address, secret: bytes) -> "Channel":
        connected = socket.create_connection(address, _HANDSHAKE_SECONDS)
        connected.sendall(secret)
        return cls(connected)

    @classmethod
    def accept(cls, listener: socket.socket, secret: bytes) -> "Channel":
        with listener:
            while True:
                connected, _ = listener.accept()
                with contextlib.suppress(OSError):
                    connected.settimeout(_HANDSHAKE_SECONDS)
                    received = b"".join(connected.recv(1) for _ in secret)
                    if hmac.compare_digest(received, secret):
                        return cls(connected)
                connected.close()

    def interrupt(self) -> None:
        """Ends a blocked send or receive. Thread-safe."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        super().close()
