"""Files on this machine, in S3 or in Google Cloud Storage, under one kind of name."""

import functools
import io
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar
from urllib.parse import parse_qsl, unquote

from pyarrow import fs

from foveate.processors.errors import PassingFetchError
from foveate.processors.media.sources import printable, scheme_of

Result = TypeVar("Result")

BUCKET_SCHEMES = ("s3", "gs", "gcs")
_PAUSES = (0.5, 2, 6)  # seconds, before each further attempt
_BUFFER_BYTES = 2**22
# Only pyarrow's own parameters, since a ? may be a wildcard or part of a name.
_QUERY = re.compile(r"\?(?=(endpoint_override|region|scheme|allow_bucket_\w+|project_id)=)")
_LASTING = re.compile(r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|NO_SUCH_|status 40[0134]")
_TRAVELLING = (
    "AWS_ACCESS_KEY_ID",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)


@dataclass(frozen=True, slots=True)
class Location:
    path: str  # absolute, or a bucket and a key
    scheme: str = ""  # empty on this machine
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
        rest, *after = _QUERY.split(text.partition("://")[2], maxsplit=1)
        authority, slash, key = rest.partition("/")
        user, _, bucket = authority.rpartition("@")
        if user not in ("", "anonymous"):
            raise ValueError(
                "A URL is no place for a key, which would be stored with the answers: set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return cls((bucket + slash + key).rstrip("/"), scheme, bool(user), "".join(after[-1:]))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else printable(self.path)

    def __truediv__(self, name: str) -> Self:
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> Self:
        """Another path in the same store."""
        return replace(self, path=path)

    @property
    def url(self) -> str:
        """What `parse` turns back into this."""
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
        bucket = self.path.partition("/")[0]
        return _filesystem(self.scheme, bucket, self.anonymous, self.query)

    def info(self) -> fs.FileInfo:
        return with_retries(lambda: self.filesystem.get_file_info(self.path))

    def children(self, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return list(with_retries(lambda: self.filesystem.get_file_info(selector)))

    def open(self, buffered: bool = True) -> BinaryIO:
        """Unbuffered, it downloads only what is asked for."""
        if not self.scheme:
            return Path(self.path).open("rb")
        return io.BufferedReader(_RemoteFile(self), _BUFFER_BYTES if buffered else 1)

    def read(self, most_bytes: int) -> bytes:
        def attempt() -> bytes:
            with self.filesystem.open_input_file(self.path) as file:
                return bytes(file.read(min(file.size(), most_bytes)))

        return with_retries(attempt)

    def write(self, content: Any) -> None:
        """The file appears whole or not at all, also if the power fails."""
        if self.scheme:
            with_retries(lambda: self._upload(content))
            return
        path = Path(self.path)
        draft = path.with_name(f".{path.name}")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self) -> None:
        try:
            with_retries(lambda: self.filesystem.delete_file(self.path))
        except FileNotFoundError:
            return

    def _upload(self, content: Any) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)


def with_retries(attempt: Callable[[], Result]) -> Result:
    """Retries with back-off after the faults that a network or a busy server causes."""
    for pause in _PAUSES:
        try:
            return attempt()
        except PassingFetchError:
            pass
        except OSError as error:
            is_remote = re.search(r"AWS Error|google::cloud", str(error))
            if isinstance(error, FileNotFoundError) or not is_remote or _LASTING.search(str(error)):
                raise
        time.sleep(pause * random.uniform(0.5, 1.5))
    return attempt()


def storage_settings() -> dict[str, str]:
    """The variables that a cluster's nodes need, to read what this process can."""
    return {name: os.environ[name] for name in _TRAVELLING if name in os.environ}


def adopt_storage_settings(settings: dict[str, str]) -> None:
    if "AWS_ACCESS_KEY_ID" in settings:  # the node's token belongs to another key
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(settings)


@functools.cache
def _filesystem(scheme: str, bucket: str, anonymous: bool, query: str) -> Any:
    if not scheme:
        return fs.LocalFileSystem()
    if scheme != "s3":
        return fs.FileSystem.from_uri(f"gs://{'anonymous@' * anonymous}{bucket}?{query}")[0]
    given: dict[str, Any] = {
        name: value == "true" if name.startswith("allow_") else value
        for name, value in parse_qsl(query)
    }
    environment = os.environ.get
    endpoint = environment("AWS_ENDPOINT_URL_S3") or environment("AWS_ENDPOINT_URL")
    given.setdefault("endpoint_override", endpoint)
    if given["endpoint_override"]:
        given.setdefault("region", environment("AWS_REGION") or environment("AWS_DEFAULT_REGION"))
    elif "region" not in given:
        given["region"] = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(anonymous=anonymous, request_timeout=30, connect_timeout=10, **given)


class _RemoteFile(io.RawIOBase):
    """Each read is a request of its own, and so can be retried."""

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
