"""One interface to local files, S3 and Google Cloud Storage."""

import contextlib
import functools
import io
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar
from urllib.parse import parse_qsl, unquote, urlencode

from pyarrow import fs

from foveate.processors.media.sources import printable, scheme_of

Result = TypeVar("Result")

BUCKET_SCHEMES = ("s3", "gs", "gcs")
RETRY_DELAYS = (0.5, 2, 6)  # seconds before each retry
_BUFFER_BYTES = 2**22
_GCS_RETRY_SECONDS = 5  # for each of our attempts; pyarrow's default is 15 minutes
# Only pyarrow's parameters start a query, because a ? can be a wildcard or part of a name.
_QUERY = re.compile(
    r"\?(?=(endpoint_override|region|scheme|allow_bucket_\w+|project_id|retry_limit_seconds)=)"
)
# pyarrow raises a plain OSError for these, so only the message tells them apart.
_PERMANENT_ERROR = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|NO_SUCH_|status 40[0134]"
)
_FORWARDED_ENV_VARS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)


class SourceUnavailable(ConnectionError):
    """A store or host does not answer. That says nothing about the file that was asked for."""


@dataclass(frozen=True, slots=True)
class Location:
    path: str  # absolute, or a bucket and a key
    scheme: str = ""  # empty for a local file
    anonymous: bool = False
    query: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        scheme = scheme_of(text)
        if scheme is None or scheme == "file":
            path = unquote(text[len("file://") :]) if scheme else text
            return cls(str(Path(path).expanduser().absolute()))
        if scheme not in BUCKET_SCHEMES:
            raise ValueError(f"Cannot open {scheme}:// locations: give a path, s3:// or gs://.")
        rest, *query = _QUERY.split(text.partition("://")[2], maxsplit=1)
        authority, slash, key = rest.partition("/")
        user, _, bucket = authority.rpartition("@")
        if user not in ("", "anonymous"):
            raise ValueError(
                "A URL is no place for a key, which would be stored with the answers: set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return cls((bucket + slash + key).rstrip("/"), scheme, bool(user), "".join(query[-1:]))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else printable(self.path)

    def __truediv__(self, name: str) -> Self:
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> Self:
        """Another path in the same store."""
        return replace(self, path=path)

    @property
    def url(self) -> str:
        """The inverse of `parse`."""
        if not self.scheme:
            return self.path
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{'anonymous@' * self.anonymous}{self.path}{query}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self.at(self.path.rpartition("/")[0] or "/")

    @property
    def filesystem(self) -> Any:
        return _filesystem(self.scheme, self.path.partition("/")[0], self.anonymous, self.query)

    def info(self) -> fs.FileInfo:
        return with_retries(lambda: self.filesystem.get_file_info(self.path))

    def children(self, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return list(with_retries(lambda: self.filesystem.get_file_info(selector)))

    def open(self, buffered: bool = True) -> BinaryIO:
        """An unbuffered remote file downloads only the byte ranges that are read."""
        if not self.scheme:
            return Path(self.path).open("rb")
        return io.BufferedReader(_RemoteFile(self), _BUFFER_BYTES if buffered else 1)

    def read(self, max_bytes: int) -> bytes:
        def attempt() -> bytes:
            with self.filesystem.open_input_file(self.path) as file:
                return bytes(file.read(min(file.size(), max_bytes)))

        return with_retries(attempt)

    def write(self, content: Any) -> None:
        """Writes atomically, even if the power fails."""
        if self.scheme:
            with_retries(lambda: self._upload(content))
            return
        with self.create() as file:
            file.write(content)

    @contextlib.contextmanager
    def create(self) -> Iterator[BinaryIO]:
        """A stream for a file that appears only once it is whole."""
        temporary = self.parent / f".{self.name}"
        try:
            if self.scheme:
                with self.filesystem.open_output_stream(temporary.path, compression=None) as stream:
                    yield stream
            else:
                with Path(temporary.path).open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
            temporary.move(self)
        finally:
            temporary.delete()

    def move(self, target: Self) -> None:
        """Replaces the target atomically, and fails if this file is gone."""
        if self.scheme:
            with_retries(lambda: self.filesystem.copy_file(self.path, target.path))
            self.delete()
        else:
            Path(self.path).replace(target.path)

    def delete(self) -> None:
        if not self.scheme:
            Path(self.path).unlink(missing_ok=True)
            return
        with contextlib.suppress(FileNotFoundError):
            with_retries(lambda: self.filesystem.delete_file(self.path))

    def _upload(self, content: Any) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)


def with_retries(attempt: Callable[[], Result]) -> Result:
    """Calls an object store, and retries with back-off after network and overload errors."""
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return attempt()
        except OSError as error:
            is_remote = re.search(r"AWS Error|google::cloud", str(error))
            if (
                isinstance(error, FileNotFoundError)
                or not is_remote
                or _PERMANENT_ERROR.search(str(error))
            ):
                raise
            if (delay := next(delays, None)) is None:
                raise SourceUnavailable(f"The bucket does not answer: {error}") from None
        time.sleep(delay * random.uniform(0.5, 1.5))


def storage_settings() -> dict[str, str]:
    """The environment variables that give other nodes this process's access to S3."""
    return {name: os.environ[name] for name in _FORWARDED_ENV_VARS if name in os.environ}


def adopt_storage_settings(settings: dict[str, str]) -> None:
    if "AWS_ACCESS_KEY_ID" in settings:  # the node's session token is for a different key
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(settings)


@functools.cache
def _filesystem(scheme: str, bucket: str, anonymous: bool, query: str) -> Any:
    if not scheme:
        return fs.LocalFileSystem()
    if scheme != "s3":
        query = urlencode({"retry_limit_seconds": _GCS_RETRY_SECONDS} | dict(parse_qsl(query)))
        return fs.FileSystem.from_uri(f"gs://{'anonymous@' * anonymous}{bucket}?{query}")[0]
    options: dict[str, Any] = {
        name: value == "true" if name.startswith("allow_") else value
        for name, value in parse_qsl(query)
    }
    endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    options.setdefault("endpoint_override", endpoint)
    if options["endpoint_override"]:
        options.setdefault("region", os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION"))
    elif "region" not in options:
        options["region"] = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(anonymous=anonymous, request_timeout=30, connect_timeout=10, **options)


class _RemoteFile(io.RawIOBase):
    """Each read is a separate range request, so it can be retried."""

    def __init__(self, location: Location) -> None:
        self._file = with_retries(lambda: location.filesystem.open_input_file(location.path))
        self._size: int = self._file.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        content = with_retries(lambda: self._file.read_at(count, self._position))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
