"""The HTTP client for media. `LLM`, Ray Data, batch jobs and the server differ only in policy."""

import asyncio
import functools
import os
import random
import re
import socket
import ssl
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from foveate.processors.media.fetch_policy import FetchPolicy

OnBytes = Callable[[int], None]

_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_TRANSIENT_STATUSES = (408, 425, 429, *range(500, 1000))


class FetchError(Exception):
    """A download failed. The message gives the cause and the fix, and is safe to show a client.

    `detail` describes the cause for a local user, and can reveal internal hosts and addresses.
    Neither contains a URL, because a URL can contain credentials.
    """

    def __init__(self, message: str, detail: str = "", is_transient: bool = False) -> None:
        super().__init__(message)
        self.detail = detail or message
        self.is_transient = is_transient


class _BlockedAddress(OSError):
    """An `OSError`, so that aiohttp goes on to the host's next address."""


class MediaFetcher:
    """Downloads URLs under a policy. Create it inside the event loop that will use it."""

    def __init__(self, policy: FetchPolicy, resolver: AbstractResolver | None = None) -> None:
        self._policy = policy
        self._domains = {_hostname(URL.build(host=name)) for name in policy.allowed_domains}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=resolver, socket_factory=self._socket, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"User-Agent": "foveate", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(
                sock_connect=policy.idle_timeout, sock_read=policy.idle_timeout
            ),
            max_line_size=policy.max_header_bytes,
            max_field_size=policy.max_header_bytes,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def fetch(self, url: str, max_bytes: int, on_bytes: OnBytes = lambda _: None) -> bytes:
        """Returns the body, or raises `FetchError`. A truncated body is longer than `max_bytes`.

        `on_bytes` receives the size of each chunk, and can raise to stop the download.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._policy.timeout
        for delay in self._policy.retry_delays:
            try:
                return await self._attempt(url, max_bytes, on_bytes, deadline)
            except FetchError as error:
                pause = delay * random.uniform(0.5, 1.5)
                if not error.is_transient or loop.time() + pause >= deadline:
                    raise
            await asyncio.sleep(pause)
        return await self._attempt(url, max_bytes, on_bytes, deadline)

    async def _attempt(self, url: str, max_bytes: int, on_bytes: OnBytes, deadline: float) -> bytes:
        try:
            async with asyncio.timeout_at(deadline), await self._get(url) as response:
                return await self._read(response, max_bytes, on_bytes)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _to_fetch_error(error, self._policy) from None

    async def _get(self, first_url: str) -> aiohttp.ClientResponse:
        """Follows redirects, and checks the scheme and the domain of each."""
        url = _parse_url(first_url)
        for _ in range(self._policy.max_redirects + 1):
            if url.scheme not in ("http", "https"):
                raise FetchError("it redirects to a URL that is not http(s). Give the image's own")
            if self._domains and _hostname(url) not in self._domains:
                raise FetchError(f"{url.host} is not in --allowed-media-domains. Send a data URL")
            options = _environment_options(url) if self._policy.allowed_networks is None else {}
            response = await self._session.get(url, allow_redirects=False, **options)
            if response.status not in _REDIRECT_STATUSES or "Location" not in response.headers:
                return response
            response.release()
            url = url.join(_parse_url(response.headers["Location"]))
        raise FetchError(
            f"it redirects over {self._policy.max_redirects} times. Give the image's own URL"
        )

    async def _read(
        self, response: aiohttp.ClientResponse, max_bytes: int, on_bytes: OnBytes
    ) -> bytes:
        if response.status not in self._policy.ok_statuses:
            raise FetchError(
                f"its server answers with status {response.status}. Check the URL",
                detail=f"HTTP Error {response.status}: {response.reason}",
                is_transient=response.status in _TRANSIENT_STATUSES,
            )
        self._check_size(response.content_length or 0, max_bytes)
        content = bytearray()
        while len(content) <= max_bytes and (chunk := await response.content.readany()):
            self._check_size(len(content) + len(chunk), max_bytes)
            on_bytes(len(chunk))
            content += chunk
        return bytes(content)

    def _check_size(self, size: int, max_bytes: int) -> None:
        if size > max_bytes and not self._policy.truncate:
            raise FetchError(
                f"it is over {max_bytes:,} bytes. Shrink it, or raise --max-image-bytes, or for a "
                "video --max-video-bytes"
            )

    def _socket(self, address_info: tuple[Any, ...]) -> socket.socket:
        """Checks the exact address that is connected to, which prevents DNS rebinding."""
        family, socket_type, protocol, _, (ip, *_) = address_info
        if not self._policy.allows_address(ip):
            raise _BlockedAddress
        return socket.socket(family, socket_type, protocol)


def fetch_blocking(url: str, max_bytes: int, policy: FetchPolicy) -> bytes:
    """`MediaFetcher.fetch` for any thread. Each call has a new event loop, so it is fork-safe."""

    async def fetch() -> bytes:
        # The system's resolver: aiohttp would otherwise use aiodns where that is installed.
        async with aclosing(MediaFetcher(policy, aiohttp.ThreadedResolver())) as fetcher:
            return await fetcher.fetch(url, max_bytes)

    if asyncio._get_running_loop():  # as in a notebook; event loops cannot be nested
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(fetch_blocking, url, max_bytes, policy).result()
    # Not `asyncio.run`, which would wait past the deadline for a name lookup in its thread.
    with closing(asyncio.SelectorEventLoop()) as loop:
        try:
            return loop.run_until_complete(fetch())
        finally:  # tasks are left by a lookup that is still running, or by Ctrl-C
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))


def _environment_options(url: URL) -> dict[str, Any]:
    """The proxy and the certificates that urllib would use for this URL.

    aiohttp's `trust_env` differs: it sends the passwords in ~/.netrc to image hosts, ignores some
    forms of proxy setting, and reads the certificate variables only once, on import.
    """
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        proxy = None
    elif url.scheme == "https" or "://" not in proxy:  # urllib always sends CONNECT without TLS
        proxy = f"http://{proxy.rpartition('://')[2]}"
    # Applications can replace this factory to configure certificate checks (PEP 476).
    settings = (ssl._create_default_https_context, *map(os.getenv, _CERTIFICATE_VARIABLES))
    return {"proxy": proxy, "ssl": _ssl_context(*settings) if url.scheme == "https" else True}


@functools.lru_cache(maxsize=1)
def _ssl_context(factory: Callable[[], ssl.SSLContext], *_cache_key: object) -> ssl.SSLContext:
    """Cached, because loading the certificates takes far more CPU time than a download."""
    return factory()


def _to_fetch_error(error: Exception, policy: FetchPolicy) -> FetchError:
    cause = getattr(error, "os_error", error)
    if isinstance(cause, _BlockedAddress):
        return FetchError(
            "it leads to a private, loopback or link-local address. Send it as a data URL, or "
            "start the server with --allowed-media-networks"
        )
    if isinstance(error, TimeoutError):
        is_idle = isinstance(error, aiohttp.ServerTimeoutError)
        return FetchError(
            f"it took over {policy.timeout:g} seconds. Send it as a data URL",
            detail="timed out" if is_idle else f"not done after {policy.timeout:g} s",
            is_transient=True,
        )
    is_unknown_host = isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN
    is_invalid = isinstance(error, ValueError)  # a malformed URL or a bad certificate
    return FetchError(
        f"the request failed with {type(error).__name__}. Check the URL",
        detail=re.sub(r"\S+://\S*", "<URL>", f"{type(cause).__name__}: {cause}"),
        is_transient=not is_unknown_host and not is_invalid,
    )


def _parse_url(url: str) -> URL:
    """A URL of printable ASCII is sent unchanged: encoding it again would break a signature."""
    return URL(url, encoded=all("!" <= character <= "~" for character in url))


def _hostname(url: URL) -> str:
    return (url.raw_host or "").lower().rstrip(".")
