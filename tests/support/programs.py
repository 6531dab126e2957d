"""Programs that some tests need on PATH."""

import contextlib
import shutil
import subprocess

import pytest


def need_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH: see docs/kubernetes.md")


@contextlib.contextmanager
def running(log, program, **flags):
    """Runs the program. Yields a function that fails, showing the log, if the program exited."""
    command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:

        def is_alive():
            assert process.poll() is None, log.read_text()[-3000:]
            return True

        try:
            yield is_alive
        finally:
            process.kill()
