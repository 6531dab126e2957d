"""Checks a request's media URLs, and downloads the remote ones under the server's policy."""

import asyncio

from aiohttp.abc import AbstractResolver

from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.admission import ReserveBytes
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.requests import MediaUrls, Sources
from foveate.processors.media.fetch_policy import FetchPolicy
from foveate.processors.media.fetcher import FetchError, MediaFetcher
from foveate.processors.media.sources import MediaKind, redact_url, scheme_of
from foveate.workers.config.options import EngineOptions

_MAX_URL_LENGTH = 2**14
_DEFAULT_VIDEO_LIMIT = 4  # not in the config, whose released defaults must not change
_DOWNLOADS_AT_ONCE = 64  # for one request


class MediaLoader:
    """Create it inside the event loop that will use it."""

    def __init__(self, config: ServerConfig, resolver: AbstractResolver | None = None) -> None:
        policy = FetchPolicy(
            timeout=config.media_timeout,
            idle_timeout=None,
            max_redirects=3,
            max_header_bytes=8190,
            ok_statuses=[200],
            truncate=False,
            allowed_domains=config.allowed_media_domains,
            allowed_networks=config.allowed_media_networks,
        )
        self.fetcher = MediaFetcher(policy, resolver)
        self._max_request_bytes = config.max_request_bytes

    async def gather(
        self, urls: MediaUrls, options: EngineOptions, charge: ReserveBytes
    ) -> Sources:
        """Maps each http(s) URL to its bytes. Data and file URLs are left for the replica."""
        _check_count("image", len(urls.images), options)
        _check_count("video", len(urls.videos) + len(urls.frames), options)
        sources: Sources = {url: url for url in urls.all}
        remote_urls = [url for url in sources if _is_remote(url, options)]
        turns = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        total_bytes = 0

        def count_bytes(size: int) -> None:
            nonlocal total_bytes
            total_bytes += size
            if total_bytes > self._max_request_bytes:
                raise FetchError(
                    f"the request's downloads are over {self._max_request_bytes:,} bytes. "
                    "Send fewer, or raise --max-request-bytes"
                )
            charge(size)

        async def download(url: str) -> None:
            kind: MediaKind = "video" if url in urls.videos else "image"
            limit = options.max_video_bytes if kind == "video" else options.max_image_bytes
            try:
                async with turns:
                    sources[url] = await self.fetcher.fetch(url, limit, count_bytes)
            except FetchError as error:
                raise _invalid_url(f"Cannot fetch {redact_url(url)}: {error}.") from None

        tasks = [asyncio.create_task(download(url)) for url in remote_urls]
        try:
            await asyncio.gather(*tasks)
        finally:  # the other downloads stop when one fails or the client disconnects
            for task in tasks:
                task.cancel()
        return sources


def _check_count(kind: MediaKind, count: int, options: EngineOptions) -> None:
    limits = {"video": _DEFAULT_VIDEO_LIMIT, **(options.limit_mm_per_prompt or {})}
    if count > (limit := limits.get(kind, count)):
        message = f"The request has {count} {kind}s, and the limit is {limit}: send fewer"
        raise ApiError(400, f"{message}, or raise --limit-mm-per-prompt.", "messages")


def _is_remote(url: str, options: EngineOptions) -> bool:
    """Whether the gateway downloads this URL. Raises if the server may not read it at all."""
    scheme = scheme_of(url)
    if scheme == "file" and not options.allowed_local_media_path:
        raise _invalid_url(
            "This server reads no local files: send a data URL, or start it with "
            "--allowed-local-media-path."
        )
    is_remote = scheme in ("http", "https") and len(url) <= _MAX_URL_LENGTH
    if not is_remote and scheme not in ("data", "file"):
        raise _invalid_url(
            "An image's url must be http(s), or data:image/png;base64,<the base64>. "
            "A video's is http(s) or data:video/mp4;base64,<the base64>. "
            "A file's file_data must be like data:application/pdf;base64,<the base64>."
        )
    return is_remote


def _invalid_url(message: str) -> ApiError:
    return ApiError(400, message, "messages", "invalid_image_url")
