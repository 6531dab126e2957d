"""Repeats a request that the hub refused for the moment, after the wait that it asks for."""

import email.utils
import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_MAX_RETRIES = 5


def with_retries(request: Callable[[], T], max_seconds: float) -> T:
    """Raises the last error once a further wait would end more than `max_seconds` from the first.

    huggingface_hub retries neither a listing nor a download that is answered with a 5xx.
    """
    deadline = None
    for attempt in range(_MAX_RETRIES):
        try:
            return request()
        except Exception as error:  # the HTTP client, and so its errors, differ between releases
            response = response_of(error)
            if response is None or response.status_code not in TRANSIENT_STATUSES:
                raise
            deadline = deadline or time.monotonic() + max_seconds
            wait = max(advised_wait(response.headers), 2**attempt)
            if time.monotonic() + wait > deadline:
                raise
            logger.warning("The hub answered %d. Retrying in %.0f s.", response.status_code, wait)
            time.sleep(wait)
    return request()


def response_of(error: BaseException) -> Any:
    """The HTTP response behind an error, or None. huggingface_hub wraps some in a cache miss."""
    response = getattr(error, "response", None)
    return getattr(error.__cause__, "response", None) if response is None else response


def advised_wait(headers: Mapping[str, str]) -> float:
    """Seconds, from `Retry-After` or from the `RateLimit` of a used-up quota. 0 without advice."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    if date := email.utils.parsedate_tz(value):
        return email.utils.mktime_tz(date) - time.time()
    reset = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0
