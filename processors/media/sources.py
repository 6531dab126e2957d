"""Resolves a path, a URL or bytes to an image, document or video file, within a size limit."""

import base64
import binascii
import contextlib
import hashlib
import io
import os
import re
import stat
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, TypeGuard
from urllib.parse import quote, unquote_to_bytes

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError, TransientDownloadError
from foveate.processors.media.fetch_policy import FetchPolicy

MediaKind = Literal["image", "video"]

BASE64_ADVICE = "Put data:image/png;base64, before base64."
_INVALID = {"image": ErrorCode.INVALID_IMAGE, "video": ErrorCode.INVALID_VIDEO}
_TOO_LARGE = {"image": ErrorCode.IMAGE_TOO_LARGE, "video": ErrorCode.VIDEO_TOO_LARGE}
# How each format's signature starts in base64. A manifest's folder may precede it.
_BASE64_IMAGE = re.compile(
    r"(^|/)(iVBORw0KGgo|9j/|R0lGOD|UklGR|JVBERi0|SUk[qr]A|TU0AK|Qk\S{6}AAAA|AAAA\S{2}Z0eXB)[\w+/=\s-]{20,}$"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageLimits:
    max_pixels: int = 256_000_000
    max_prompt_pixels: int | None = None  # of all images in a prompt
    max_bytes: int = 128 * 2**20
    memory_bytes: int = 2 * 2**30  # for the `decode_bytes` of all images in progress
    page_seconds: float = 10  # of CPU time, to open a PDF or to render one page
    local_root: Path | None = None  # files outside this folder are refused; None allows any
    caches: bool = True  # keeps processed images and videos, in a share of `memory_bytes`
    reduces_jpegs: bool = False  # decodes a large one at a half, a quarter or an eighth of its size
    max_videos: int | None = None  # in a prompt
    video_bytes: int = 2 * 2**30
    video_pixels: int = 7680 * 4320  # of a frame
    video_seconds: float = 2 * 3600
    video_decode_seconds: float = 300  # of CPU time

    def bytes_for(self, kind: MediaKind) -> int:
        return self.video_bytes if kind == "video" else self.max_bytes


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """An image, document or video file, as bytes or a path. A path is read only when needed."""

    content: Path | bytes
    name: str  # for error messages

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        try:
            return self.content.open("rb")
        except OSError as error:
            raise _unreadable(self.name, error) from None

    def size(self) -> int:
        with self.open() as file:
            return file.seek(0, os.SEEK_END)

    def digest(self) -> bytes:
        """The SHA-256 of the content."""
        if isinstance(self.content, bytes):
            return hashlib.sha256(self.content).digest()
        with self.open() as file:
            return bytes(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]

    def version(self) -> Hashable:
        """A key for caches, which changes with the content. Bytes remember their hash."""
        if isinstance(self.content, bytes):
            return len(self.content), hash(self.content)
        with self.open() as file:
            status = os.fstat(file.fileno())
        return str(self.content), status.st_ino, status.st_size, status.st_ctime_ns


ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | EncodedImage


def is_file(source: object) -> TypeGuard[ImageSource]:
    """Whether it names or holds an encoded file, and is not pixels or a page."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | EncodedImage)


def unwrap(source: object) -> object:
    """Hugging Face datasets give an image as {"bytes": ..., "path": ...}."""
    if isinstance(source, Mapping):
        return source.get("bytes") or source.get("path") or source
    return source


def resolve_source(
    source: ImageSource, limits: ImageLimits, kind: MediaKind = "image"
) -> EncodedImage:
    """Downloads or locates a file, and checks its size and location against the limits."""
    if isinstance(source, str):
        source = _resolve_string(source, limits.bytes_for(kind), kind)
    elif isinstance(source, bytes | bytearray | memoryview):
        source = EncodedImage(bytes(source), f"the {kind}")
    if not isinstance(source, EncodedImage):
        return _resolve_path(Path(source), limits, kind)
    if isinstance(source.content, Path):
        return EncodedImage(_resolve_path(source.content, limits, kind).content, source.name)
    _check_size(len(source.content), source.name, limits, kind)
    return source


def download(url: str, max_bytes: int, policy: FetchPolicy) -> EncodedImage:
    """Downloads an http(s) URL. `resolve_source` refuses a result that was truncated."""
    # Imported here, because aiohttp is slow to import and most programs download nothing.
    from foveate.processors.media.fetcher import FetchError, fetch_blocking

    try:
        quoted = quote(url, safe="%/:=&?~#+!$,;'@()*[]")  # existing escapes stay as they are
        return EncodedImage(fetch_blocking(quoted, max_bytes, policy), redact_url(url))
    except (FetchError, UnicodeError) as error:
        cause = error.detail if isinstance(error, FetchError) else error
        is_transient = isinstance(error, FetchError) and error.is_transient
        raise (TransientDownloadError if is_transient else RequestError)(
            printable(f"Cannot fetch {redact_url(url)} ({cause}): check the URL."),
            code=ErrorCode.DOWNLOAD_FAILED,
        ) from None


def scheme_of(source: str) -> str | None:
    """A URL's scheme in lower case, or None for a path."""
    scheme, colon, _ = source[:16].partition(":")
    is_url = colon and (scheme.lower() == "data" or source.startswith("://", len(scheme)))
    return scheme.lower() if is_url else None


def is_base64_image(text: str) -> bool:
    return _BASE64_IMAGE.search(text) is not None


def redact_url(url: str) -> str:
    """Removes the query and the user info, which can contain credentials."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:300]


def printable(text: Path | str) -> str:
    """Escapes what is not valid UTF-8, as in some file names, for use in a message or a column."""
    return str(text).encode(errors="backslashreplace").decode()


def _resolve_string(source: str, max_bytes: int, kind: MediaKind) -> Path | EncodedImage:
    scheme = scheme_of(source)
    if scheme is None:
        return Path(source)
    if scheme == "file":
        quoted = source[len("file://") :].removeprefix("localhost")
        return Path(os.fsdecode(unquote_to_bytes(quoted)))
    if scheme == "data":
        return EncodedImage(_decode_data_url(source, kind), f"the data URL's {kind}")
    if scheme in ("http", "https"):
        return download(source, max_bytes, FetchPolicy())
    raise RequestError(
        f"Cannot fetch {scheme}:// URLs: give http(s), a path or the {kind}'s bytes.",
        code=ErrorCode.DOWNLOAD_FAILED,
    )


def _resolve_path(path: Path, limits: ImageLimits, kind: MediaKind) -> EncodedImage:
    name = printable(path)
    if len(name) > 4096:
        raise RequestError(f"That is too long for a path. {BASE64_ADVICE}")
    try:
        path = path.expanduser().resolve()
        is_allowed = limits.local_root is None or path.is_relative_to(limits.local_root)
        status = path.stat() if is_allowed else None
    except (OSError, ValueError, RuntimeError) as error:
        _refuse_base64(name)
        raise _unreadable(name, error) from None
    if status is None:
        _refuse_base64(name)
        raise RequestError(f"{name} is outside allowed_local_media_path: move it, or send bytes.")
    if not stat.S_ISREG(status.st_mode):
        raise RequestError(
            f"{name} is not a file: give the path of one {kind}.", code=ErrorCode.UNREADABLE_FILE
        )
    _check_size(status.st_size, name, limits, kind)
    return EncodedImage(path, name)


def _refuse_base64(name: str) -> None:
    if is_base64_image(name):
        raise RequestError(f"That is base64 text, not a path. {BASE64_ADVICE}") from None


def _decode_data_url(url: str, kind: MediaKind) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().endswith(";base64"):
        with contextlib.suppress(ValueError):  # fast path: standard base64, as nearly all are
            return binascii.a2b_base64(payload, strict_mode=True)
        with contextlib.suppress(ValueError):  # escaped, wrapped, unpadded or URL-safe base64
            text = b"".join(_unescaped_pieces(payload)).decode("ascii")
            return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    media_type = "video/mp4" if kind == "video" else "image/png"
    raise RequestError(
        f"The data URL is malformed: write data:{media_type};base64,<the base64>.",
        code=_INVALID[kind],
    )


def _unescaped_pieces(payload: str, length: int = 2**16) -> Iterator[bytes]:
    """Removes percent escapes and whitespace, in pieces so that other threads can run."""
    start = 0
    while start < len(payload):
        cost.check_aborted()
        end = start + length
        if (escape := payload.find("%", end - 2, end)) >= 0:
            end = escape
        # Quoted-printable has the same escapes, after "=". `unquote` is far slower and larger.
        piece = payload[start:end].replace("=", "=3D").replace("%", "=")
        yield binascii.a2b_qp(piece).translate(None, b" \t\n\r\v\f")
        start = end


def _check_size(size: int, name: str, limits: ImageLimits, kind: MediaKind) -> None:
    if size == 0:
        raise RequestError(
            f"Cannot read {name}: it is empty. Copy or send it again.", code=_INVALID[kind]
        )
    if size > limits.bytes_for(kind):
        raise RequestError(
            f"Cannot read {name}: it is over the limit of {limits.bytes_for(kind):,} bytes. "
            f"Compress it, or raise max_{kind}_bytes.",
            code=_TOO_LARGE[kind],
        )


def _unreadable(name: str, error: Exception) -> RequestError:
    cause = getattr(error, "strerror", None) or error
    return RequestError(
        f"Cannot read {name} ({cause}): check the path and its permissions.",
        code=ErrorCode.UNREADABLE_FILE,
    )
