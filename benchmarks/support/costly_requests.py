"""The costliest requests of each kind that a server's default limits admit, and one they refuse."""

import base64
import functools
import json
import secrets
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

CHAT = "/v1/chat/completions"
_GREY = (1, 0, 1)  # bit depth, PNG colour type and channels
_RGBA = (8, 6, 4)
_ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}


@dataclass(frozen=True, slots=True)
class Kind:
    body: Callable[[], dict[str, Any]]
    path: str = CHAT
    connections: int = 4
    is_cached: bool = False  # by the server, so every round needs a new body

    def request(self) -> bytes:
        content = json.dumps(self.body(), separators=(",", ":")).encode()
        head = f"POST {self.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n"
        return f"{head}Content-Type: application/json\r\n\r\n".encode() + content


@functools.cache
def blank_png(width: int, height: int, layout: tuple[int, int, int] = _GREY) -> bytes:
    """Written row by row, since the whole image would take gigabytes here too."""
    depth, colour_type, channels = layout
    row = bytes(1 + (width * depth * channels + 7) // 8)
    deflate = zlib.compressobj(1)
    pixels = b"".join(deflate.compress(row) for _ in range(height)) + deflate.flush()
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def pdf_of(objects: Sequence[bytes], trailer_entries: bytes = b"") -> bytes:
    """A PDF of these objects, which are numbered from 1. The first is the catalog."""
    content = bytearray(b"%PDF-1.7\n")
    table = bytearray(b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1))
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(content)
        content += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    trailer = b"trailer\n<</Size %d/Root 1 0 R%b>>\n" % (len(objects) + 1, trailer_entries)
    return bytes(content + table + trailer + b"startxref\n%d\n%%%%EOF\n" % len(content))


def pdf_stream(data: bytes, entries: bytes = b"") -> bytes:
    return b"<<%b/Length %d>>\nstream\n%b\nendstream" % (entries, len(data), data)


@functools.cache
def slow_pdf(fills: int = 100_000, pages: int = 1) -> bytes:
    """A few kB, in which each page is painted over `fills` times with a translucent colour."""
    drawing = zlib.compress(b"/G gs " + b"0 0 m 612 1 l 611 792 l 1 791 l f " * fills)
    page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 3 0 R"
    page += b"/Resources<</ExtGState<</G<</ca 0.5>>>>>>>>"
    kids = b" ".join(b"%d 0 R" % (4 + index) for index in range(pages))
    tree = b"<</Type/Pages/Kids[%b]/Count %d>>" % (kids, pages)
    catalog = b"<</Type/Catalog/Pages 2 0 R>>"
    return pdf_of([catalog, tree, pdf_stream(drawing, b"/Filter/FlateDecode"), *[page] * pages])


def about(*images: bytes, text: str = "What is this?") -> dict[str, Any]:
    urls = (f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}


def _empty_parts(messages: int) -> dict[str, Any]:
    content = [{"type": "text", "text": ""}] * 4000
    return {"messages": [{"role": "user", "content": content}] * messages, "max_tokens": 1}


def _huge_images() -> dict[str, Any]:
    return about(*[blank_png(15_900, 15_900)] * 3)


def _document(content: bytes) -> dict[str, Any]:
    url = f"data:application/pdf;base64,{base64.b64encode(content).decode()}"
    part = {"type": "file", "file": {"filename": "a.pdf", "file_data": url}}
    return {"messages": [{"role": "user", "content": [part, "What is this?"]}]}


def _long_text() -> dict[str, Any]:
    return about(text="<image> a " * 100_000)


def _large_grammar() -> dict[str, Any]:
    rules = "".join(f'r{n} ::= "a" | "b" r{n + 1}\n' for n in range(4000))
    grammar = f'root ::= r0\n{rules}r4000 ::= "{secrets.token_hex(8)}"'
    return about() | {"structured_outputs": {"grammar": grammar}}


def _escaped_url() -> dict[str, Any]:
    part = {"type": "image_url", "image_url": "data:image/png;base64," + "%41" * 40 * 2**20}
    return {"messages": [{"role": "user", "content": [part]}]}


def _many_answers() -> dict[str, Any]:
    stop = [f"{number:256}" for number in range(128)]
    return about() | _ENDLESS | {"n": 128, "stop": stop}


def _many_prompts() -> dict[str, Any]:
    allowed = list(range(256)) * 256
    return {"prompt": ["Hello"] * 128, "allowed_token_ids": allowed, "max_tokens": 1}


KINDS = {
    "huge-images": Kind(_huge_images),
    "rgba-image": Kind(lambda: about(blank_png(15_900, 15_900, _RGBA))),
    "64-photos": Kind(lambda: about(*[blank_png(4000, 3000)] * 64)),
    "slow-pdf": Kind(lambda: _document(slow_pdf())),
    "64-pages": Kind(lambda: _document(slow_pdf(fills=500, pages=64))),
    "128-MiB-body": Kind(lambda: about(blank_png(64, 64) + bytes(95 * 2**20)), connections=1),
    "escaped-url": Kind(_escaped_url, connections=1),
    "320000-parts": Kind(lambda: _empty_parts(80)),
    "32000-parts": Kind(lambda: _empty_parts(8)),
    "long-text": Kind(_long_text),
    "tokenize-text": Kind(_long_text, "/tokenize"),
    "tokenize-images": Kind(lambda: _huge_images() | {"return_previews": True}, "/tokenize"),
    "grammar": Kind(_large_grammar, is_cached=True),
    "128-answers": Kind(_many_answers, connections=1),
    "128-prompts": Kind(_many_prompts, "/v1/completions", connections=1),
    "1500-requests": Kind(lambda: about() | _ENDLESS, connections=1500),
}
