"""A file lock for processes that share a cache. The OS releases it when its holder dies."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Where the lock cannot be written, neither can the files that it guards.
        with contextlib.suppress(OSError):
            stack.enter_context(FileLock(path))  # creates the parent folders
        yield
