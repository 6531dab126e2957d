"""Reads and checks a request's JSON, and refuses an oversized one before it costs much."""

import asyncio
from typing import TypeVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from foveate.deploy.gateway.admission import Charge
from foveate.deploy.protocol.errors import ApiError, first_error
from foveate.deploy.protocol.requests import Body

Parsed = TypeVar("Parsed", bound=Body)

_JSON = "application/json"
_UPLOAD_SECONDS = 300
_MOST_VALUES = 2**20  # each takes far more memory once it is parsed


async def read_body(
    request: Request, kind: type[Parsed], most_bytes: int, charge: Charge
) -> tuple[Parsed, int]:
    """Also returns its size."""
    # A page on another site can make a browser post a form here, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise ApiError(415, f"The body must be JSON: send the header Content-Type: {_JSON}.")
    content = await _receive(request, most_bytes, charge)
    if len(content) > _MOST_VALUES and sum(map(content.count, b",[{")) > _MOST_VALUES:
        raise ApiError(413, f"The body has over {_MOST_VALUES:,} values or commas: send less.")
    try:
        fields = pydantic_core.from_json(content, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON ({error}): correct it.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(fields), len(content)
    except ValidationError as error:
        place, message = first_error(error)
        raise ApiError(400, message, place) from None


async def _receive(request: Request, most_bytes: int, charge: Charge) -> bytearray:
    stated, content = request.headers.get("content-length", ""), bytearray()
    _check_size(int(stated) if stated.isdecimal() else 0, most_bytes)
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                _check_size(len(content) + len(part), most_bytes)
                charge(len(part))
                content += part
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "The body did not arrive whole and in time: send it again.") from None
    return content


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ApiError(
            413,
            f"The body is over the limit of {most_bytes:,} bytes: send fewer or smaller images, "
            "or raise --max-request-bytes.",
        )
