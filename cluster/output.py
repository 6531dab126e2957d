"""A batch job's output folder: Parquet parts that appear whole, and a record of the job."""

import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

FORMAT_VERSION = 1
_RECORD = "_foveate.json"  # Parquet readers pass over names that start with _ or a dot
_OWN_FILE = re.compile(r"\.?part-\d{6,}\.parquet|" + re.escape(_RECORD))
_ROWS_A_PART = 500
_SECONDS_A_PART = 30


class OutputFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        """Checks the folder, but changes nothing before `begin`."""
        self._path = path
        self._pending: list[pa.Table] = []
        self._parts, self._last_commit = 0, time.monotonic()
        if path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file, but the output is a folder: choose another name.")
        if (path / _RECORD).exists():
            if not overwrite:
                raise ValueError(
                    f"{path} holds an earlier job's answers: choose another folder, or replace "
                    "them with --overwrite."
                )
        elif path.exists() and any(not file.name.startswith((".", "_")) for file in path.iterdir()):
            raise ValueError(f"{path} holds other files: choose a new or empty folder.")

    def begin(self, settings: Mapping[str, Any]) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        for file in self._path.iterdir():
            if _OWN_FILE.fullmatch(file.name):
                file.unlink()
        record = {"format_version": FORMAT_VERSION, **settings}
        (self._path / _RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    def add(self, rows: pa.Table) -> None:
        self._pending.append(rows)
        due = time.monotonic() - self._last_commit >= _SECONDS_A_PART
        if due or sum(map(len, self._pending)) >= _ROWS_A_PART:
            self.commit()

    def commit(self) -> None:
        if self._pending:
            name = f"part-{self._parts:06}.parquet"
            draft = self._path / f".{name}"
            pq.write_table(pa.concat_tables(self._pending), draft)
            draft.replace(self._path / name)
            self._pending, self._parts = [], self._parts + 1
        self._last_commit = time.monotonic()
