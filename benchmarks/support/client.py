"""Times chat completions against any OpenAI endpoint."""

import asyncio
import base64
import io
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from PIL import Image


@dataclass
class Timing:
    """In seconds from the request's start."""

    first_token: float = 0.0
    last_token: float = 0.0
    prompt_tokens: int = 0
    tokens: int = 0
    token_ids: list[int] = field(default_factory=list)  # where the server gives them
    error: str | None = None


def data_url(image: Image.Image, file_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return f"data:image/{file_format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def question(
    image_url: str | None, text: str, new_tokens: int, stream: bool = True, **extra: Any
) -> dict[str, Any]:
    images = [{"type": "image_url", "image_url": {"url": image_url}}] if image_url else []
    content = [*images, {"type": "text", "text": text}]
    return {
        "messages": [{"role": "user", "content": content}],
        "temperature": 0,
        "max_tokens": new_tokens,
        "ignore_eos": True,
        **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
        **extra,
    }


class Client:
    """`url` ends in /v1. The key, if one is needed, is read from OPENAI_API_KEY."""

    def __init__(self, url: str, model: str | None = None) -> None:
        self._url = url.rstrip("/")
        key = os.environ.get("OPENAI_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.model = model or asyncio.run(self._first_model())

    def send(self, bodies: Sequence[dict[str, Any]], concurrency: int) -> list[Timing]:
        async def send_all() -> list[Timing]:
            turns = asyncio.Semaphore(concurrency)

            async def in_turn(body: dict[str, Any]) -> Timing:
                async with turns:
                    return await self._send(session, body)

            async with self._session() as session:
                return await asyncio.gather(*map(in_turn, bodies))

        return asyncio.run(send_all())

    def _session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=3600)
        return aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=timeout)

    async def _first_model(self) -> str:
        async with self._session() as session, session.get(f"{self._url}/models") as response:
            response.raise_for_status()
            return str((await response.json())["data"][0]["id"])

    async def _send(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> Timing:
        timing = Timing()
        began = time.perf_counter()
        url = f"{self._url}/chat/completions"
        body = body | {"model": self.model}
        try:
            async with session.post(url, json=body) as response:
                if response.status != 200:
                    return Timing(error=f"{response.status}: {await response.text()}")
                if not body.get("stream"):
                    _note(await response.json(), timing, time.perf_counter() - began)
                async for line in response.content:
                    if line.startswith(b"data:") and b"{" in line:
                        _note(json.loads(line[len("data:") :]), timing, time.perf_counter() - began)
        except (aiohttp.ClientError, TimeoutError) as error:
            return Timing(error=repr(error))
        if not timing.tokens:
            timing.error = timing.error or "The server reported no usage."
        return timing


def _note(chunk: dict[str, Any], timing: Timing, now: float) -> None:
    if error := chunk.get("error"):
        timing.error = str(error)
    for choice in chunk.get("choices") or ():
        if choice.get("finish_reason") or choice["delta"].get("content"):  # not the role alone
            timing.first_token = timing.first_token or now
            timing.last_token = now
        timing.token_ids += choice.get("token_ids") or ()
    if usage := chunk.get("usage"):
        timing.prompt_tokens = usage["prompt_tokens"]
        timing.tokens = usage["completion_tokens"]
