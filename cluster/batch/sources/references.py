"""The paths and URLs in a manifest's cells."""

import contextlib
import json
import posixpath
from pathlib import Path

from foveate.cluster.storage import Location
from foveate.processors.media.sources import scheme_of


def listed(cell: object) -> list[str]:
    """A cell names one image, or has a list of them, which in a CSV file is JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    items = cell if isinstance(cell, list) else [cell]
    items = [
        item.get("path") or item.get("url") if isinstance(item, dict) else item for item in items
    ]
    return [text for item in items if item is not None and (text := str(item).strip())]


def resolved(reference: str, folder: Location) -> str:
    """A relative path starts at the folder, on whichever store that is."""
    if reference.startswith(("/", "~/")) or scheme_of(reference):
        return reference
    if "\\" in reference and (folder.scheme or not Path(folder.path, reference).exists()):
        reference = reference.replace("\\", "/")  # written on Windows
    path = f"{folder.path.rstrip('/')}/{reference}"
    return folder.at(posixpath.normpath(path)).url if folder.scheme else path
