"""Runs `foveate serve` on loopback, for as long as a benchmark needs it."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def running_server(model: str, threads: int, *more_flags: str) -> Iterator[int]:
    """Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--port", str(port), "--device", "cpu", "--num-threads", str(threads)]
    command = [sys.executable, "-m", "foveate", "serve", model, *flags, *more_flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith("Serving at") for line in process.stdout or ()):
                sys.exit("The server did not start.")
            yield port
        finally:
            process.terminate()
            process.communicate()
