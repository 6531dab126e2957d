"""File digests, with which nodes compare their copies of a model without reading all weights."""

import hashlib
import json
from pathlib import Path

_BYTES_PER_TENSOR = 4096
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def digest(path: Path) -> str:
    """Hashes a whole file. For safetensors, only the header and the start of every tensor."""
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            return hashlib.file_digest(file, "sha256").hexdigest()
        length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        header = file.read(length)
        summary = hashlib.sha256(header + str(path.stat().st_size).encode())
        try:
            entries = json.loads(header)
            spans = [entries[name]["data_offsets"] for name in entries if name != "__metadata__"]
        except (ValueError, KeyError, TypeError):  # the weight loader reports a damaged file
            spans = []
        for start, end in spans:
            file.seek(8 + length + start)
            summary.update(file.read(min(end - start, _BYTES_PER_TENSOR)))
    return summary.hexdigest()
