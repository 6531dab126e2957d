"""The encoded bytes of an image, from a path, a URL or memory, within a size limit."""

import base64
import binascii
import contextlib
import http.client
import io
import os
import socket
import stat
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from foveate.processors.errors import PassingFetchError, RequestError

_SILENCE_SECONDS = 10
_DOWNLOAD_SECONDS = 120


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageLimits:
    max_pixels: int = 256_000_000
    max_bytes: int = 128 * 2**20
    local_root: Path | None = None  # files outside it are refused; None allows any


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """A file stays on disk until it is decoded."""

    content: Path | bytes
    name: str  # for messages

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        try:
            return self.content.open("rb")
        except OSError as error:
            raise _unreadable(self.name, error) from None


def locate(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview | EncodedImage,
    limits: ImageLimits,
) -> EncodedImage:
    if isinstance(source, EncodedImage):
        if isinstance(source.content, Path):
            return _on_disk(source.content, limits)
        return _in_memory(source.content, source.name, limits)
    if isinstance(source, bytes | bytearray | memoryview):
        return _in_memory(bytes(source), "the image", limits)
    if not isinstance(source, str):
        return _on_disk(Path(source), limits)
    scheme = scheme_of(source)
    if scheme == "data":
        return _in_memory(_decode_data_url(source), "the data URL's image", limits)
    if scheme is None:
        return _on_disk(Path(source), limits)
    if scheme == "file":
        quoted = source[len("file://") :].removeprefix("localhost")
        return _on_disk(Path(os.fsdecode(urllib.parse.unquote_to_bytes(quoted))), limits)
    if scheme in ("http", "https"):
        return _in_memory(download(source, limits.max_bytes), without_secrets(source), limits)
    raise RequestError(f"Cannot fetch {scheme}:// URLs: give http(s), a path or the image's bytes.")


def scheme_of(source: str) -> str | None:
    """None for a path."""
    scheme, colon, _ = source[:16].partition(":")
    is_url = colon and (scheme.lower() == "data" or source.startswith("://", len(scheme)))
    return scheme.lower() if is_url else None


def printable(path: Path | str) -> str:
    """A file's name need not be UTF-8, but a message or a column must be."""
    return str(path).encode(errors="backslashreplace").decode()


def _in_memory(content: bytes, name: str, limits: ImageLimits) -> EncodedImage:
    _check_size(len(content), name, limits)
    return EncodedImage(content, name)


def _on_disk(path: Path, limits: ImageLimits) -> EncodedImage:
    name = printable(path)
    if len(name) > 4096:
        raise RequestError("That is too long for a path. Put data:image/png;base64, before base64.")
    try:
        path = path.expanduser().resolve()
        root = limits.local_root
        allowed = root is None or path.is_relative_to(root)
        status = path.stat() if allowed else None
    except (OSError, ValueError, RuntimeError) as error:
        raise _unreadable(name, error) from None
    if status is None:
        raise RequestError(f"{name} is outside allowed_local_media_path: move it, or send bytes.")
    if not stat.S_ISREG(status.st_mode):
        raise RequestError(f"{name} is not a file: give the path of one image.")
    _check_size(status.st_size, name, limits)
    return EncodedImage(path, name)


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            with contextlib.suppress(binascii.Error):  # nearly all are in the plain form
                return binascii.a2b_base64(payload, strict_mode=True)
            text = "".join(urllib.parse.unquote(payload).split())
            return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        pass
    raise RequestError("The data URL is malformed: write data:image/png;base64,<the base64>.")


def download(url: str, most_bytes: int) -> bytes:
    """Stops soon after `most_bytes`, so the result is whole only if it is no longer than that."""
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    content = bytearray()
    try:
        quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(quoted, headers={"User-Agent": "foveate"})
        with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS) as response:
            while len(content) <= most_bytes and (part := response.read1(2**16)):
                content += part
                if time.monotonic() > deadline:
                    raise TimeoutError(f"not done after {_DOWNLOAD_SECONDS} s")
            if len(content) <= most_bytes and getattr(response, "length", None):
                raise ConnectionError("the connection closed before the end")
    except (OSError, ValueError, http.client.HTTPException) as error:
        kind = PassingFetchError if _may_pass(error) else RequestError
        raise kind(f"Cannot fetch {without_secrets(url)} ({error}): check the URL.") from None
    return bytes(content)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (408, 425, 429) or error.code >= 500
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, socket.gaierror):
        return cause.errno == socket.EAI_AGAIN
    is_wrong = isinstance(cause, ValueError | http.client.InvalidURL)  # a bad certificate too
    return isinstance(cause, OSError | http.client.HTTPException) and not is_wrong


def without_secrets(url: str) -> str:
    """Signed URLs carry their credentials in the query, others before the host."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:300]


def _check_size(size: int, name: str, limits: ImageLimits) -> None:
    if size == 0:
        raise RequestError(f"Cannot read {name}: it is empty. Copy or send it again.")
    if size > limits.max_bytes:
        raise RequestError(
            f"Cannot read {name}: it is over the limit of {limits.max_bytes:,} bytes. "
            "Compress it, or raise max_image_bytes."
        )


def _unreadable(name: str, error: Exception) -> RequestError:
    cause = getattr(error, "strerror", None) or error
    return RequestError(f"Cannot read {name} ({cause}): check the path and its permissions.")
