"""Runs one function for a node's driver, in a new process.

huggingface_hub and transformers read their settings once, on import, and a driver serves engines
with different ones. A checkpoint's imports may also crash, which the driver must outlive.
"""

import asyncio
import os
import pickle
import sys
from collections.abc import Mapping

from foveate.cluster.node.call_result import CallResult


async def call_in_subprocess(call: bytes, environment: Mapping[str, str]) -> bytes:
    """From a pickled function and its arguments to a pickled `CallResult`.

    The driver opens neither, and so imports nothing heavy.
    """
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-Pc",
        f"from {__name__} import main; main()",
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env={**environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    try:
        reply, _ = await process.communicate(call)
    except asyncio.CancelledError:
        process.kill()
        raise
    ended = CallResult(error=f"Its helper process ended with status {process.returncode}.")
    return reply or pickle.dumps(ended)


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # whatever else is printed must not mix with the reply
        call = sys.stdin.buffer.read()
        pickle.dump(CallResult.of(_call, call), replies)
    os._exit(0)  # winding torch down takes a second


def _call(call: bytes) -> object:
    function, *arguments = pickle.loads(call)
    return function(*arguments)
