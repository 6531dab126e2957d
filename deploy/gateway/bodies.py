"""Reads and validates a request's JSON body, and refuses an oversized body before parsing it."""

import asyncio
from concurrent.futures import Executor
from typing import TypeVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from foveate.deploy.gateway.admission import ReserveBytes
from foveate.deploy.gateway.json_size import JsonSizeCheck
from foveate.deploy.protocol.errors import ApiError, first_error
from foveate.deploy.protocol.requests import Body

Parsed = TypeVar("Parsed", bound=Body)

_JSON = "application/json"
_UPLOAD_SECONDS = 300
_INLINE_BYTES = 2**14  # a larger body may take long enough to keep other requests waiting
_PIECE_BYTES = 2**18


async def read_body(
    request: Request, kind: type[Parsed], max_bytes: int, charge: ReserveBytes, thread: Executor
) -> tuple[Parsed, int]:
    """Returns the validated body and its size in bytes. `thread` parses the large bodies."""
    # A page on another site can make a browser post a form here, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise ApiError(415, f"The body must be JSON: send the header Content-Type: {_JSON}.")
    content = await _receive(request, max_bytes, charge)
    if len(content) <= _INLINE_BYTES:
        return _parse(content, kind), len(content)
    return await asyncio.wrap_future(thread.submit(_parse, content, kind)), len(content)


def _parse(content: bytearray, kind: type[Parsed]) -> Parsed:
    try:
        fields = pydantic_core.from_json(content, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON ({error}): correct it.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        param, message = first_error(error)
        raise ApiError(400, message, param) from None


async def _receive(request: Request, max_bytes: int, charge: ReserveBytes) -> bytearray:
    length = request.headers.get("content-length", "")
    _check_size(int(length) if length.isdecimal() else 0, max_bytes)
    content = bytearray()
    size_check = JsonSizeCheck()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                _check_size(len(content) + len(part), max_bytes)
                charge(len(part))
                for start in range(0, len(part), _PIECE_BYTES):
                    if content:
                        await asyncio.sleep(0)  # parts that have already arrived do not yield
                    piece = part[start : start + _PIECE_BYTES]
                    size_check.feed(piece)
                    content += piece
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
