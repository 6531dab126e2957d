"""Keeps processed images and videos, so that a second question about one decodes nothing."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from foveate.processors.cost import check_aborted

_ABORT_POLL_SECONDS = 0.1
_ENTRY_BYTES = 2**11  # for the key and the Python objects


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)


class _Entry(NamedTuple):
    value: Any
    size: int


class MediaCache:
    """Thread-safe. Drops the least recently used values to stay within `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._in_progress: set[Hashable] = set()
        self._changed = threading.Condition()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(
        self,
        key: Hashable,
        make: Callable[[], Value],
        is_current: Callable[[], bool] = lambda: True,
    ) -> Value:
        """Calls `make` for a new key, or for None. Other threads with that key wait for it.

        The value is kept only if `is_current` then says that its source has not changed.
        """
        if key is None:
            return make()
        with self._changed:
            while key in self._in_progress:
                check_aborted()
                self._changed.wait(_ABORT_POLL_SECONDS)
            if key in self._entries:
                self._entries.move_to_end(key)
                return cast(Value, self._entries[key].value)
            self._in_progress.add(key)
        try:
            value = make()
            size = value.nbytes + _ENTRY_BYTES
            if size <= self.capacity and is_current():
                self._add(key, _Entry(value, size))
            return value
        finally:
            with self._changed:
                self._in_progress.discard(key)
                self._changed.notify_all()

    def _add(self, key: Hashable, entry: _Entry) -> None:
        with self._changed:
            self._entries[key] = entry
            self.used += entry.size
            while self.used > self.capacity:
                _, oldest = self._entries.popitem(last=False)
                self.used -= oldest.size
