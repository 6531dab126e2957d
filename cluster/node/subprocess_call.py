"""Runs one function for a node driver, in a subprocess.

huggingface_hub and transformers read their variables once, on import, and a driver serves engines
with different values. Importing a checkpoint's code may also crash, which must not kill the driver.
"""

import asyncio
import os
import pickle
import sys
from collections.abc import Mapping

from foveate.cluster.node.call_result import CallResult


async def call_in_subprocess(call: bytes, environment: Mapping[str, str]) -> bytes:
    """Takes a pickled function and its arguments, and returns a pickled `CallResult`.

    The driver unpickles neither, so it imports nothing heavy.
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
    crashed = CallResult(error=f"Its helper process ended with status {process.returncode}.")
    return reply or pickle.dumps(crashed)


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # printed output must not mix with the reply
        pickle.dump(CallResult.capture(_call, sys.stdin.buffer.read()), replies)
    os._exit(0)  # a normal exit takes a second once torch is imported


def _call(call: bytes) -> object:
    function, *arguments = pickle.loads(call)
    return function(*arguments)
