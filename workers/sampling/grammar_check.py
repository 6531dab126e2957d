"""Compiles a grammar in a subprocess first, so that a crash or a slow one cannot stop the engine.

A long chain of references overflows llguidance's stack, which ends the whole process, and some
patterns take it minutes. This file is also the subprocess's program, so it imports little.
"""

import functools
import resource
import subprocess
import sys
import threading

_ALWAYS_SAFE_LENGTH = 1000
_CPU_SECONDS = 3
_STACK_BYTES = 2**20  # much less than the engine's threads have, for a safety margin


@functools.lru_cache(maxsize=256)
def is_tractable(source: str) -> bool:
    """Whether compiling ends in time and does not crash. An invalid grammar also passes."""
    if len(source) <= _ALWAYS_SAFE_LENGTH:
        return True
    done = subprocess.run(
        [sys.executable, "-P", __file__], input=source.encode(), capture_output=True
    )
    if done.returncode > 0:
        raise RuntimeError(f"the grammar check failed: {done.stderr.decode()[-300:]}")
    return done.returncode == 0  # negative if a signal killed it


def _compile_with_limits(source: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    def compile_grammar() -> None:
        LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_grammar).start()


if __name__ == "__main__":
    _compile_with_limits(sys.stdin.buffer.read().decode())
