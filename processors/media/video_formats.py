"""Recognises video files by their names and first bytes. Importing this does not import PyAV."""

import contextlib
import os
import re
from pathlib import Path

from foveate.processors.media.decoding.formats import has_image_signature
from foveate.processors.media.sources import EncodedImage, scheme_of, unwrap

VIDEO_EXTENSIONS = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv"}
    | {".webm", ".wmv"}
)
SIGNATURE_BYTES = 512
# The only FFmpeg demuxers that are run. None of them is a playlist or a script.
_DEMUXERS = {
    name: re.compile(signature, re.DOTALL)
    for name, signature in {
        "mov": rb".{4}(ftyp|moov|mdat)|\0{3}.(wide|free|skip)",
        "matroska": rb"\x1a\x45\xdf\xa3",
        "avi": rb"RIFF.{4}AVI ",
        "flv": rb"FLV\x01",
        "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
        "ogg": rb"OggS\0",
        "mpeg": rb"\0\0\x01\xba",
        "gif": rb"GIF8[79]a",
        "mpegts": rb"(G.{187}){2}G|.{4}(G.{191}){2}G",
    }.items()
}


def demuxer_for(start: bytes) -> str | None:
    """From a file's first `SIGNATURE_BYTES`. None if it is not in a supported container."""
    name = next((name for name, signature in _DEMUXERS.items() if signature.match(start)), None)
    return name if name == "gif" or not has_image_signature(start) else None


def has_video_signature(start: bytes) -> bool:
    """A GIF counts as an image, unless it is given as a video."""
    return demuxer_for(start) not in (None, "gif") and b"%PDF" not in start


def is_video_name(reference: str) -> bool:
    if scheme_of(reference) == "data":
        return reference[:11].lower() == "data:video/"
    return _extension(reference) in VIDEO_EXTENSIONS


def is_video(source: object, reads_file: bool = False) -> bool:
    """Goes by a path's or a URL's name, and by the start of bytes. Downloads nothing.

    With `reads_file`, a local file that has no video's name is also judged by its start.
    """
    source = unwrap(source)
    if isinstance(source, EncodedImage):
        source = source.content
    if isinstance(source, bytes | bytearray | memoryview):
        return has_video_signature(bytes(source[:SIGNATURE_BYTES]))
    if not isinstance(source, str | os.PathLike):
        return False
    if is_video_name(reference := os.fsdecode(source)):
        return True
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if reads_file and (path := Path(reference).expanduser()).is_file():
            with path.open("rb") as file:
                return has_video_signature(file.read(SIGNATURE_BYTES))
    return False


def _extension(reference: str) -> str:
    path = reference.partition("?")[0] if scheme_of(reference) else reference
    return "." + path[-8:].rpartition(".")[2].lower() if "." in path[-8:] else ""
