"""Reads and validates a request's JSON body, and refuses an oversized body before parsing it."""

import asyncio
from typing import TypeVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from foveate.deploy.gateway.admission import ReserveBytes
from foveate.deploy.protocol.errors import ApiError, first_error
from foveate.deploy.protocol.requests import Body

Parsed = TypeVar("Parsed", bound=Body)

_JSON = "application/json"
_UPLOAD_SECONDS = 300
_MAX_VALUES = 2**20  # a parsed value takes far more memory than its text


async def read_body(
    request: Request, kind: type[Parsed], max_bytes: int, charge: ReserveBytes
) -> tuple[Parsed, int]:
    """Returns the validated body and its size in bytes."""
    # A page on another site can make a browser post a form here, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise ApiError(415, f"The body must be JSON: send the header Content-Type: {_JSON}.")
    content = await _receive(request, max_bytes, charge)
    if len(content) > _MAX_VALUES and sum(map(content.count, b",[{")) > _MAX_VALUES:
        raise ApiError(413, f"The body has over {_MAX_VALUES:,} values or commas: send less.")
    try:
        fields = pydantic_core.from_json(content, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON ({error}): correct it.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(fields), len(content)
    except ValidationError as error:
        param, message = first_error(error)
        raise ApiError(400, message, param) from None


async def _receive(request: Request, max_bytes: int, charge: ReserveBytes) -> bytearray:
    length = request.headers.get("content-length", "")
    _check_size(int(length) if length.isdecimal() else 0, max_bytes)
    content = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                _check_size(len(content) + len(part), max_bytes)
                charge(len(part))
                content += part
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "The body did not arrive whole and in time: send it again.") from None
    return content


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ApiError(
            413,
            f"The body is over the limit of {max_bytes:,} bytes: send fewer or smaller images, "
            "or raise --max-request-bytes.",
        )
