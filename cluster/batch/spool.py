"""The rows that are still to be answered, on disk. The job writes it, and then its clerk reads."""

import pickle
import sqlite3
import tempfile
import zlib
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from foveate.cluster.batch.formats.base import Container
from foveate.cluster.batch.rows import Row, Sheet
from foveate.cluster.batch.scratch import scratch_database

_SHEETS_IN_MEMORY = 64


class Spool:
    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="foveate-rows-", delete=False) as file:
            self.path = file.name
        self._database = scratch_database(self.path)
        self._database.execute("CREATE TABLE sheets (number INTEGER PRIMARY KEY, rows, kept)")
        self.sizes: list[int] = []
        self.containers: list[Container | None] = []
        self.kept = lru_cache(_SHEETS_IN_MEMORY)(self._kept)

    def add(self, sheet: Sheet) -> None:
        # A pickled slice of a table would hold all of it.
        kept = pa.BufferOutputStream()
        with pa.ipc.new_stream(kept, sheet.kept.schema) as writer:
            writer.write_table(sheet.kept)
        rows = zlib.compress(pickle.dumps(sheet.rows), 1)
        values = (len(self.sizes), rows, kept.getvalue().to_pybytes())
        self._database.execute("INSERT INTO sheets VALUES (?, ?, ?)", values)
        self._database.commit()
        self.sizes.append(len(sheet.rows))
        self.containers.append(sheet.container)

    def unlink(self) -> None:
        """Whoever has it open can read on, and a killed job leaves nothing behind."""
        Path(self.path).unlink(missing_ok=True)

    def close(self) -> None:
        self.unlink()
        self._database.close()

    def _kept(self, number: int) -> pa.Table:
        query = "SELECT kept FROM sheets WHERE number = ?"
        return pa.ipc.open_stream(self._database.execute(query, [number]).fetchone()[0]).read_all()


class SpoolReader:
    def __init__(self, path: str) -> None:
        uri = f"{Path(path).as_uri()}?immutable=1"
        self._database = sqlite3.connect(uri, uri=True, check_same_thread=False)

    def packed_rows(self, number: int) -> bytes:
        query = "SELECT rows FROM sheets WHERE number = ?"
        return bytes(self._database.execute(query, [number]).fetchone()[0])


def unpacked(rows: bytes) -> list[Row]:
    return list(pickle.loads(zlib.decompress(rows)))
