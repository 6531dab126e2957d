"""Compiles a grammar in a process of its own, before an engine dares to.

A long chain of references overflows llguidance's stack, which ends the whole process, and some
patterns take it minutes. This file is also that process's program, so it imports little.
"""

import functools
import resource
import subprocess
import sys
import threading

_HARMLESS_CHARACTERS = 1000
_CPU_SECONDS = 3
_STACK_BYTES = 2**20  # a small part of what the engine's threads have


@functools.lru_cache(maxsize=256)
def is_tractable(source: str) -> bool:
    """Also true of a grammar that is merely wrong, for which the compiler has a message."""
    if len(source) <= _HARMLESS_CHARACTERS:
        return True
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    if done.returncode > 0:
        raise RuntimeError(f"the grammar's trial failed: {done.stderr.decode()[-300:]}")
    return done.returncode == 0  # a signal gives less


def _try(source: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    def compile_it() -> None:
        LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_it).start()


if __name__ == "__main__":
    _try(sys.stdin.buffer.read().decode())
