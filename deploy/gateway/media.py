"""The images that a request names: fetched within limits, or refused."""

import asyncio
import socket
from collections.abc import Sequence
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.addresses import is_allowed
from foveate.deploy.gateway.admission import Charge
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.requests import Sources
from foveate.processors.media.sources import scheme_of, without_secrets
from foveate.workers.config.options import EngineOptions

_MOST_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_LONGEST_URL = 2**14


class _Refused(Exception):
    """The message gives the cause and the cure."""


class _PrivateAddress(OSError):
    pass


class MediaLoader:
    """Make it inside its event loop."""

    def __init__(self, config: ServerConfig, resolver: AbstractResolver | None = None) -> None:
        self._config = config
        self._domains = {_host(URL.build(host=name)) for name in config.allowed_media_domains}
        connector = aiohttp.TCPConnector(resolver=resolver, socket_factory=self._socket, limit=0)
        # No proxy from the environment either, since it would choose the address itself.
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"User-Agent": "foveate", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def close(self) -> None:
        await self._session.close()

    async def gather(self, urls: Sequence[str], options: EngineOptions, charge: Charge) -> Sources:
        """Data and file URLs stay as they are, for the replica to read."""
        most = (options.limit_mm_per_prompt or {})["image"]
        if len(urls) > most:
            message = f"The request has {len(urls)} images, and the limit is {most}: send fewer"
            raise ApiError(400, f"{message}, or raise --limit-mm-per-prompt.", "messages")
        sources: Sources = {url: url for url in urls}
        remote = [url for url in sources if _is_remote(url, options)]
        total = 0

        def count(size: int) -> None:
            nonlocal total
            if (total := total + size) > self._config.max_request_bytes:
                raise _Refused(
                    f"the request's downloads are over {self._config.max_request_bytes:,} bytes. "
                    "Send fewer, or raise --max-request-bytes"
                )
            charge(size)

        tasks = [
            asyncio.create_task(self._fetch(u, options.max_image_bytes, count)) for u in remote
        ]
        try:
            return sources | dict(zip(remote, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()

    async def _fetch(self, url: str, most_bytes: int, charge: Charge) -> bytes:
        seconds = self._config.media_timeout
        try:
            async with asyncio.timeout(seconds):
                return await self._follow(URL(url, encoded=_is_encoded(url)), most_bytes, charge)
        except _Refused as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it took over {seconds:g} seconds. Send it as a data URL"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = f"the request failed with {type(error).__name__}. Check the URL"
            if isinstance(getattr(error, "os_error", None), _PrivateAddress):
                cause = (
                    "it leads to a private, loopback or link-local address. Send it as a data URL, "
                    "or start the server with --allowed-media-networks"
                )
        raise _invalid(f"Cannot fetch {without_secrets(url)}: {cause}.")

    async def _follow(self, url: URL, most_bytes: int, charge: Charge) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            if url.scheme not in ("http", "https"):
                raise _Refused("it redirects to a URL that is not http(s). Give the image's own")
            if self._domains and _host(url) not in self._domains:
                raise _Refused(f"{url.host} is not in --allowed-media-domains. Send a data URL")
            async with self._session.get(url, allow_redirects=False) as response:
                target = response.headers.get("Location")
                if response.status not in _REDIRECTS or target is None:
                    return await _read(response, most_bytes, charge)
                url = url.join(URL(target, encoded=_is_encoded(target)))
        raise _Refused(f"it redirects over {_MOST_REDIRECTS} times. Give the image's own URL")

    def _socket(self, target: tuple[Any, ...]) -> socket.socket:
        """Called with the very address that is about to be connected to, so none can slip by."""
        family, kind, protocol, _, address = target
        if not is_allowed(address[0], self._config.allowed_media_networks):
            raise _PrivateAddress
        return socket.socket(family, kind, protocol)


async def _read(response: aiohttp.ClientResponse, most_bytes: int, charge: Charge) -> bytes:
    if response.status != 200:
        raise _Refused(f"its server answers with status {response.status}. Check the URL")
    too_large = _Refused(f"it is over {most_bytes:,} bytes. Shrink it, or raise --max-image-bytes")
    if (response.content_length or 0) > most_bytes:
        raise too_large
    content = bytearray()
    async for part in response.content.iter_any():
        if len(content) + len(part) > most_bytes:
            raise too_large
        charge(len(part))
        content += part
    return bytes(content)


def _is_remote(url: str, options: EngineOptions) -> bool:
    """Raises for what may not be read at all."""
    scheme = scheme_of(url)
    if scheme == "file" and not options.allowed_local_media_path:
        raise _invalid(
            "This server reads no local files: send a data URL, or start it with "
            "--allowed-local-media-path."
        )
    if scheme in ("data", "file"):
        return False
    if scheme not in ("http", "https") or len(url) > _LONGEST_URL:
        raise _invalid("An image's url must be http(s), or data:image/png;base64,<the base64>.")
    return True


def _is_encoded(url: str) -> bool:
    """Then it is sent as it is: encoding it again would break a signed URL."""
    return all("!" <= character <= "~" for character in url)


def _host(url: URL) -> str:
    return (url.raw_host or "").lower().rstrip(".")


def _invalid(message: str) -> ApiError:
    return ApiError(400, message, "messages", "invalid_image_url")
