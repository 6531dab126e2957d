"""SQLite files for what grows with the data set, so that memory does not."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Iterator

_CACHE_KIB = 32 * 1024


def scratch_database(path: str = "") -> sqlite3.Connection:
    """With no path it has no name, so even a killed job leaves nothing behind."""
    database = sqlite3.connect(path, check_same_thread=False)
    for setting in ("journal_mode = OFF", "synchronous = OFF", f"cache_size = -{_CACHE_KIB}"):
        database.execute(f"PRAGMA {setting}")
    return database


@contextlib.contextmanager
def explaining_full_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(
            f"Cannot keep the job's lists in {tempfile.gettempdir()} ({error}): free some space, "
            "or point TMPDIR at a larger disk. Then run the same command again."
        ) from None
