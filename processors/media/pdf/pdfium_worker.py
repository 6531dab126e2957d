"""The program of a PDFium subprocess. `pdfium_pool.py` starts it, and it imports little.

A request is a pickled tuple. A reply is JSON and then raw pixels, so that a subprocess which a
document has corrupted cannot run code in its parent.
"""

import contextlib
import json
import math
import os
import pickle
import re
import resource
import select
import signal
import socket
import sys
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

IDLE_SECONDS = 60  # the subprocess then exits
LENGTH_BYTES = 8
_MAX_DOCUMENTS = 4
_MAX_CHARACTERS = 2**16  # of a text layer; a dense page has a tenth of that
# PDFium writes \x02 for a hyphen that ends a line, and no line end after it.
_LINE = re.compile(r"\S[^\r\n\x02]*\x02?")

Reply = tuple[dict[str, Any], Any]  # JSON fields, and a buffer


class _OpenDocument(NamedTuple):
    document: Any
    content: bytes  # empty for a file on disk


class _Documents:
    """The most recently used documents, which stay open."""

    def __init__(self) -> None:
        self._open: OrderedDict[Hashable, _OpenDocument] = OrderedDict()

    @property
    def held_bytes(self) -> int:
        return sum(len(one.content) for one in self._open.values())

    def get(self, key: Hashable, content: str | bytes | None, max_bytes: int) -> Any:
        """`content` is a path or the file. Returns None if it is needed and was not given."""
        if key not in self._open:
            if content is None:
                return None
            size = len(content)
            while self._open and (
                len(self._open) >= _MAX_DOCUMENTS or self.held_bytes + size > max_bytes
            ):
                _, oldest = self._open.popitem(last=False)
                oldest.document.close()
            held = content if isinstance(content, bytes) else b""
            self._open[key] = _OpenDocument(_open(content), held)
        self._open.move_to_end(key)
        return self._open[key].document


def _open(content: str | bytes) -> Any:
    """For a PDF with no pages, `PdfDocument` would report the error of an earlier document."""
    from pypdfium2 import PdfDocument, PdfiumError, raw

    if isinstance(content, bytes):  # PDFium does not copy it, so the caller must keep it
        handle = raw.FPDF_LoadMemDocument64(content, len(content), None)
    else:
        handle = raw.FPDF_LoadDocument(os.fsencode(content), None)
    if not handle:
        raise PdfiumError("PDFium cannot open it", raw.FPDF_GetLastError())
    document = PdfDocument(handle)
    document.init_forms()
    if len(document) < 1:
        document.close()
        raise PdfiumError("it has no pages")
    if document.formenv:  # pypdfium2 would tint the fields blue
        raw.FPDF_RemoveFormFieldHighlight(document.formenv)
    return document


def _count(document: Any) -> Reply:
    return {"count": len(document)}, b""


def _measure(document: Any, index: int) -> Reply:
    """In points, after the crop box and the rotation. The page's content is not parsed."""
    return {"size": document.get_page_size(index)}, b""


def _render(document: Any, index: int, width: int, height: int) -> Reply:
    """`PdfPage.render` takes one scale and rounds up, so it cannot give an exact size."""
    from pypdfium2 import PdfBitmap, raw

    bitmap = PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    with contextlib.closing(document[index]) as page:
        arguments = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT)
        raw.FPDF_RenderPageBitmap(*arguments)
        if document.formenv:
            raw.FPDF_FFLDraw(document.formenv, *arguments)
    return {}, bitmap.buffer


def _read_text(document: Any, index: int) -> Reply:
    """The visible lines in the order they are drawn, each as text, left, top, right and bottom."""
    from pypdfium2 import raw

    lines: list[list[Any]] = []
    turns: Counter[int] = Counter()  # characters by the quarter turns of their line
    with contextlib.closing(document[index]) as page:
        page_left, page_bottom, page_right, page_top = page.get_bbox()
        text_page = page.get_textpage()
        count = min(text_page.count_chars(), _MAX_CHARACTERS)
        codes = (raw.FPDFText_GetUnicode(text_page.raw, n) for n in range(count))
        text = "".join(chr(min(code, sys.maxunicode)) for code in codes)
        for line in _LINE.finditer(text):
            ends = (line.start(), line.start() + len(line[0].rstrip()) - 1)
            boxes = [text_page.get_charbox(end, loose=True) for end in ends]
            xs = [x for box in boxes for x in box[::2]]
            ys = [y for box in boxes for y in box[1::2]]
            is_beside = max(xs) < page_left or min(xs) > page_right
            if is_beside or max(ys) < page_bottom or min(ys) > page_top:
                continue
            angle = raw.FPDFText_GetCharAngle(text_page.raw, line.start())
            turns[round(angle / (math.pi / 2)) % 4 if angle > 0 else 0] += len(line[0])
            lines.append([line[0], min(xs), -max(ys), max(xs), -min(ys)])
    for _ in range(max(turns, key=turns.__getitem__, default=0)):  # until most text is upright
        lines = [[text, top, -right, bottom, -left] for text, left, top, right, bottom in lines]
    return {"lines": lines}, b""


_TASKS: dict[str, Any] = {
    "count": _count,
    "measure": _measure,
    "render": _render,
    "text": _read_text,
}


def _answer(documents: _Documents, request: tuple[Any, ...]) -> Reply:
    from pypdfium2 import PdfiumError

    key, content, max_bytes, seconds, task, arguments = request
    # SIGPROF ends the process, even inside PDFium and even if the parent has died.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        if (document := documents.get(key, content, max_bytes)) is None:
            return {"needs_content": True}, b""
        reply: Reply = _TASKS[task](document, *arguments)
        return reply
    except PdfiumError as error:
        return {"error": str(error), "code": error.err_code}, b""
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(connection: socket.socket) -> None:
    documents = _Documents()
    requests = connection.makefile("rb")
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    while waiting.poll(IDLE_SECONDS * 1000):
        start = time.process_time()
        fields, buffer = _answer(documents, pickle.load(requests))
        fields["seconds"] = time.process_time() - start
        fields |= {"buffer_bytes": len(buffer), "held_bytes": documents.held_bytes}
        header = json.dumps(fields).encode()
        connection.sendall(len(header).to_bytes(LENGTH_BYTES) + header)
        if buffer:
            connection.sendall(buffer)
        del buffer


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):  # the parent left
        _serve(socket.socket(fileno=0))
    os._exit(0)
