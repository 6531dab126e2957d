"""Digests by which nodes compare their copies of a model, without reading all of its weights."""

import hashlib
import json
from pathlib import Path
from typing import BinaryIO

_BYTES_A_TENSOR = 4096
_LONGEST_HEADER = 100_000_000  # the format's own limit


def digest(path: Path) -> str:
    """Of a whole file, or for weights of their header and the start of every tensor."""
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            return _sample(file, path.stat().st_size)
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sample(file: BinaryIO, size: int) -> str:
    length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
    header = file.read(length)
    summary = hashlib.sha256(header + str(size).encode())
    try:
        entries = json.loads(header)
        spans = [entries[name]["data_offsets"] for name in entries if name != "__metadata__"]
    except (ValueError, KeyError, TypeError):  # the loader says what is wrong with it
        spans = []
    for start, end in spans:
        file.seek(8 + length + start)
        summary.update(file.read(min(end - start, _BYTES_A_TENSOR)))
    return summary.hexdigest()
