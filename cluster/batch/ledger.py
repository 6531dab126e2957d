"""Which ids the output has, and which the input has shown so far."""

import zlib
from collections.abc import Sequence

import pyarrow as pa

from foveate.cluster.batch.rows import Row
from foveate.cluster.batch.scratch import scratch_database
from foveate.cluster.data.row_settings import Settings


class RepeatedId(Exception):
    """The argument is the row's number."""


class ChangedPrompt(Exception):
    """The argument is the row's number."""


class Ledger:
    def __init__(self) -> None:
        self._database = scratch_database()
        self._database.execute(
            "CREATE TABLE ids (id TEXT PRIMARY KEY, failed, asked, seen) WITHOUT ROWID"
        )
        self.finished_and_seen = 0

    def add_finished(
        self, table: pa.Table, prompts: Sequence[str | None], settings: Sequence[Settings]
    ) -> None:
        ids, failed = table["id"].to_pylist(), table["error"].is_valid().to_pylist()
        rows = zip(ids, failed, map(_digest, prompts, settings), strict=True)
        self._database.executemany("INSERT OR REPLACE INTO ids VALUES (?, ?, ?, 0)", rows)

    def admit(self, rows: Sequence[Row], retry_errors: bool) -> list[int]:
        """The numbers of the rows that are still to be answered."""
        known, wanted, here = self._look_up([row.id for row in rows]), [], set()
        for number, row in enumerate(rows):
            failed, asked, seen = known.get(row.id, (None, None, False))
            if seen or row.id in here:
                raise RepeatedId(number)
            here.add(row.id)
            if failed == 0 and asked != _digest(row.prompt, row.settings):
                raise ChangedPrompt(number)
            if failed is None or (failed and retry_errors):
                wanted.append(number)
        self.finished_and_seen += len(known)
        self.mark_seen([row.id for row in rows])
        return wanted

    def mark_seen(self, ids: Sequence[str]) -> None:
        self._database.executemany(
            "INSERT INTO ids VALUES (?, NULL, NULL, 1) ON CONFLICT (id) DO UPDATE SET seen = 1",
            zip(ids),
        )

    def seen_and_failed(self, ids: Sequence[str]) -> list[bool]:
        known = self._look_up(ids)
        return [one in known and bool(known[one][0] and known[one][2]) for one in ids]

    def close(self) -> None:
        self._database.close()

    def _look_up(self, ids: Sequence[str]) -> dict[str, tuple[int | None, int | None, bool]]:
        known = {}
        for start in range(0, len(ids), 900):  # old builds of SQLite take 999 arguments
            some = ids[start : start + 900]
            query = f"SELECT * FROM ids WHERE id IN ({','.join('?' * len(some))})"
            known.update({row[0]: row[1:] for row in self._database.execute(query, some)})
        return known


def _digest(prompt: str | None, settings: Settings | None) -> int:
    text = (prompt or "") + (repr(settings) if settings else "")
    return zlib.crc32(text.encode(errors="surrogatepass"))
