"""Compiles a grammar in a subprocess first, so that a crash or a slow one cannot stop the engine.

A long chain of references overflows llguidance's stack, which ends the whole process, and some
patterns take it minutes, as can converting GBNF. This file is also the subprocess's program,
so it imports little.
"""

import functools
import resource
import subprocess
import sys
import threading

_ALWAYS_SAFE_LENGTH = 1000
_CPU_SECONDS = 3
_MALFORMED = 3  # an exit status
_STACK_BYTES = 2**20  # much less than the engine's threads have, for a safety margin


@functools.lru_cache(maxsize=256)
def is_tractable(source: str) -> bool:
    """Whether compiling ends in time and does not crash. An invalid grammar also passes."""
    return len(source) <= _ALWAYS_SAFE_LENGTH or _run_with_limits("compile", source) is not None


@functools.lru_cache(maxsize=256)
def convert_gbnf(text: str) -> str | None:
    """llguidance's source for a GBNF grammar, or None if that takes too long."""
    if len(text) <= _ALWAYS_SAFE_LENGTH:
        return _convert(text)
    return _run_with_limits("convert", text)


def _run_with_limits(task: str, text: str) -> str | None:
    done = subprocess.run(
        [sys.executable, "-P", __file__, task], input=text.encode(), capture_output=True
    )
    if done.returncode == _MALFORMED:
        raise ValueError(done.stderr.decode()[-300:])
    if done.returncode > 0:
        raise RuntimeError(f"the grammar check failed: {done.stderr.decode()[-300:]}")
    return None if done.returncode else done.stdout.decode()  # negative if a signal killed it


def _convert(text: str) -> str:
    from llguidance import grammar_from

    return grammar_from("gbnf", text)


def _compile(source: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    def compile_grammar() -> None:
        LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()

    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_grammar).start()


def _main(task: str, text: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    if task == "compile":
        _compile(text)
        return
    try:
        sys.stdout.buffer.write(_convert(text).encode())
    except ValueError as error:
        sys.stderr.write(str(error)[:300])
        sys.exit(_MALFORMED)


if __name__ == "__main__":
    _main(sys.argv[1], sys.stdin.buffer.read().decode())
