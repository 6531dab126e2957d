"""One actor beside the job, for what its stages must remember when their own processes die."""

import asyncio
from collections import Counter
from collections.abc import Hashable

from foveate.cluster.batch.spool import SpoolReader

ParcelKey = tuple[int, int]  # a sheet, and the parcel's first row in it


class Clerk:
    def __init__(self, spool_path: str, window: int) -> None:
        self._spool, self._window = SpoolReader(spool_path), window
        self._changed = asyncio.Condition()
        self._out: set[ParcelKey] = set()
        self._received: set[ParcelKey] = set()
        self._unfinished: Counter[Hashable] = Counter()

    async def reset(self) -> None:
        """Before each run of the pipeline."""
        async with self._changed:
            self._out.clear()
            self._received.clear()

    async def packed_rows(self, sheet: int) -> bytes:
        return self._spool.packed_rows(sheet)

    async def issue(self, parcel: ParcelKey) -> None:
        """Waits for room. Ray Data holds readers back by bytes, and paths weigh next to nothing."""
        async with self._changed:
            if parcel not in self._received:  # a reader that is retried starts over
                await self._changed.wait_for(
                    lambda: parcel in self._out or len(self._out) < self._window
                )
                self._out.add(parcel)

    async def receive(self, parcel: ParcelKey) -> None:
        async with self._changed:
            self._out.discard(parcel)
            self._received.add(parcel)
            self._changed.notify_all()

    async def begin(self, work: Hashable) -> int:
        """How often this work has been begun and not ended, which is how often it was killed."""
        self._unfinished[work] += 1
        return self._unfinished[work] - 1

    async def end(self, work: Hashable) -> None:
        del self._unfinished[work]
