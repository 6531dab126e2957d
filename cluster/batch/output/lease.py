"""Locks an output folder against a second job. A killed job's lock is released or expires."""

import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from pyarrow.fs import FileType

from foveate.cluster.storage import Location

logger = logging.getLogger(__name__)

_LOCK = "_foveate.lock"
_LEASES = "_foveate.leases"
_CONTENT = b"foveate batch"
_TERM_SECONDS = 20
_RENEWAL_SECONDS = 3
_MARGIN_SECONDS = 8  # of the term, for a write that is under way and for the store's rounding


@contextlib.contextmanager
def exclusive(folder: Location) -> Iterator[Callable[[], None]]:
    """Gives a check to call before each change, which raises if the folder is no longer ours."""
    if folder.scheme:
        with contextlib.closing(_Lease(folder)) as lease:
            yield lease.check
        return
    Path(folder.path).mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(Path(folder.path, _LOCK), timeout=0))
        except Timeout:
            raise _in_use(folder) from None
        yield lambda: None


class _Lease:
    """Each job writes a file of its own and then lists them, so of two, one sees the other.

    That needs no conditional write, which pyarrow lacks. Ages are by the store's clock.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._own = folder / _LEASES / uuid.uuid4().hex
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._lost = False
        try:
            self._acquire()
        except BaseException:
            with contextlib.suppress(OSError):
                self._own.delete()
            raise
        threading.Thread(target=self._keep, name="foveate-lease", daemon=True).start()

    def check(self) -> None:
        if self._has_lapsed():
            self._renew()
        if self._lost:
            raise taken_over(self._folder)

    def close(self) -> None:
        self._closed.set()
        with self._lock, contextlib.suppress(OSError):  # then it runs out by itself
            self._own.delete()

    def _acquire(self) -> None:
        """Another's lease is either renewed, and so alive, or runs out."""
        first_seen: dict[str, float] = {}
        for seconds in itertools.count():
            self._renewed = time.time()  # the monotonic clock stands still while a machine sleeps
            if not (others := self._write_and_list()):
                return
            if any(first_seen.setdefault(path, when) != when for path, when in others.items()):
                raise _in_use(self._folder)
            if seconds == 2 * _RENEWAL_SECONDS:
                logger.warning("Waiting for the lease of a job that was killed to run out.")
            time.sleep(1)

    def _write_and_list(self) -> dict[str, float]:
        """When each other live lease was last renewed. Those that have run out are removed."""
        self._own.write(_CONTENT)
        entries = (entry for entry in self._own.parent.children() if entry.type == FileType.File)
        others = {entry.path: entry.mtime_ns / 1e9 for entry in entries}
        now = others.pop(self._own.path)
        for path in [path for path, when in others.items() if now - when > _TERM_SECONDS]:
            self._own.at(path).delete()
            del others[path]
        return others

    def _has_lapsed(self) -> bool:
        return time.time() - self._renewed > _TERM_SECONDS - _MARGIN_SECONDS

    def _renew(self) -> None:
        with self._lock:
            if self._closed.is_set() or self._lost:
                return
            began = time.time()
            if not self._has_lapsed():
                self._own.write(_CONTENT)
            elif self._own.info().type != FileType.File or self._write_and_list():
                self._lost = True
                self._own.delete()
            self._renewed = began

    def _keep(self) -> None:
        while not self._closed.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # `check` raises it, if it lasts
                self._renew()


def taken_over(folder: Location) -> OSError:
    return OSError(f"This job stalled, and another has taken over {folder}. Let that one finish.")


def _in_use(folder: Location) -> ValueError:
    return ValueError(f"Another job is writing to {folder}: wait for it, or choose another folder.")
