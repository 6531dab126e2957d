"""Finds a batch job's images."""

import os
from dataclasses import dataclass
from pathlib import Path

from foveate.processors.images import IMAGE_EXTENSIONS


@dataclass(frozen=True, slots=True)
class Listing:
    images: list[Path]  # absolute and sorted
    skipped: int  # files without an image's extension


def list_images(folder: Path) -> Listing:
    """Every file with an image's extension, readable or not, in and below `folder`."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder: give the one that holds the images.")

    def refuse(error: OSError) -> None:
        raise ValueError(f"Cannot list {error.filename} ({error.strerror}): check its permissions.")

    images, skipped, seen = [], 0, set()
    for parent, folders, names in os.walk(folder.resolve(), onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # links can form a loop
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        for name in names:
            path = Path(parent, name)
            if path.suffix.lower() in IMAGE_EXTENSIONS:
                images.append(path)
            else:
                skipped += 1
    if not images:
        endings = " ".join(sorted(IMAGE_EXTENSIONS))
        raise ValueError(
            f"{folder} holds no images: none of its {skipped} files ends in {endings}."
        )
    return Listing(sorted(images), skipped)
