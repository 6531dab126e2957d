"""Tells a host's outage from a bad URL, so that an outage does not turn rows into errors."""

import threading
import time
from collections import deque
from urllib.parse import urlsplit

from foveate.cluster import ray_compat
from foveate.cluster.data.fetching import fetch
from foveate.cluster.storage import SourceUnavailable
from foveate.processors.errors import RequestError, TransientDownloadError
from foveate.processors.media.sources import EncodedImage

_NAMESPACE = "foveate-hosts"
_RECENT_DOWNLOADS = 1000
_MIN_SHARE = 0.1  # of the recent downloads; a crawl's many small hosts come and go
_PAUSE_SECONDS = 1


class OutageWatch:
    """Downloads images, and waits for a host that has served this job and then stops answering.

    Thread-safe. With a `job_id`, an actor that starts during an outage knows those hosts too.
    """

    def __init__(self, timeout: float, job_id: str | None = None) -> None:
        self._timeout = timeout
        self._job_id = job_id
        self._lock = threading.Lock()
        self._recent: deque[str] = deque(maxlen=_RECENT_DOWNLOADS)
        self._good_urls: dict[str, str] = {}  # of main hosts
        self._down_since: dict[str, float] = {}

    def fetch(self, url: str, max_bytes: int) -> EncodedImage:
        host = _host(url)
        with self._lock:
            self._recent.append(host)
            is_main = self._recent.count(host) >= _MIN_SHARE * len(self._recent)
        is_last_try = not (is_main and self._timeout)
        while True:
            try:
                image = fetch(url, max_bytes)
            except TransientDownloadError as error:
                if is_last_try or not self._has_served(host):
                    raise
                # If another URL works, this one is at fault, or the host has just come back.
                is_last_try = self._is_up(host)
                if not is_last_try:
                    self._pause(host, error)
            else:
                if is_main:
                    self._note_success(host, url)
                return image

    def _note_success(self, host: str, url: str) -> None:
        if self._job_id and host not in self._good_urls:
            ray_compat.kv_put(_NAMESPACE, f"{self._job_id} {host}".encode(), "served")
        self._good_urls[host] = url
        self._down_since.pop(host, None)

    def _has_served(self, host: str) -> bool:
        key = f"{self._job_id} {host}".encode()
        return host in self._good_urls or bool(self._job_id and ray_compat.kv_get(_NAMESPACE, key))

    def _is_up(self, host: str) -> bool:
        if host not in self._good_urls:
            return False
        try:
            fetch(self._good_urls[host], 1, retry=False)
        except RequestError as error:
            return not isinstance(error, TransientDownloadError)
        return True

    def _pause(self, host: str, error: Exception) -> None:
        now = time.monotonic()
        if now - self._down_since.setdefault(host, now) >= self._timeout:
            raise SourceUnavailable(
                f"{host} has stopped answering, for over {self._timeout:g} s. {error}"
            )
        time.sleep(_PAUSE_SECONDS)


def _host(url: str) -> str:
    try:
        return urlsplit(url).netloc.rpartition("@")[2]
    except ValueError:  # `fetch` reports a malformed URL
        return ""
