"""Draws the sample PDF in examples/documents: two pages of text, with a table."""

import ctypes
from pathlib import Path

import pypdfium2 as pdfium
import pypdfium2.raw as raw

WIDTH = 595  # A4, in points
HEIGHT = 842
MARGIN = 72
ROW_HEIGHT = 24

# Each page is a list of blocks: a heading, a paragraph's lines, or a table's rows.
PAGES = [
    [
        ("heading", "Orchard Harvest Report"),
        (
            "paragraph",
            [
                "The harvest began on 4 September and ended five weeks later. A dry summer kept",
                "the fruit small, but the trees carried more of it than in any year since the",
                "orchard was planted.",
            ],
        ),
        (
            "paragraph",
            [
                "The table gives the yield of each fruit. Apples were again the largest crop, and",
                "the young plum trees were picked for the first time.",
            ],
        ),
        (
            "table",
            [
                ["Fruit", "Trees", "Crates", "Weight in kg"],
                ["Apples", "120", "465", "8370"],
                ["Pears", "64", "210", "3780"],
                ["Plums", "35", "58", "696"],
            ],
        ),
        ("paragraph", ["Most of the crop went to the market, and the rest was pressed for juice."]),
    ],
    [
        ("heading", "Plans for Next Year"),
        (
            "paragraph",
            [
                "Forty cherry trees will be planted on the south slope in March. They need a new",
                "water line, which will be laid before the first frost.",
            ],
        ),
        (
            "paragraph",
            [
                "The cold store is too small for a harvest of this size. A second room will add",
                "space for 300 crates, so that pears can be sold until February.",
            ],
        ),
    ],
]


class Canvas:
    """Draws blocks on a new page, from the top down. The text stays selectable."""

    def __init__(self, document: pdfium.PdfDocument) -> None:
        self.document = document
        self.page = document.new_page(WIDTH, HEIGHT)
        self.top = HEIGHT - MARGIN

    def heading(self, text: str) -> None:
        self._text(text, MARGIN, self.top - 20, 20, bold=True)
        self.top -= 40

    def paragraph(self, lines: list[str]) -> None:
        for line in lines:
            self.top -= 16
            self._text(line, MARGIN, self.top, 12)
        self.top -= 16

    def table(self, rows: list[list[str]]) -> None:
        width = (WIDTH - 2 * MARGIN) / len(rows[0])
        self.top -= 8
        for row in rows:
            self.top -= ROW_HEIGHT
            for column, cell in enumerate(row):
                left = MARGIN + column * width
                box = raw.FPDFPageObj_CreateNewRect(left, self.top, width, ROW_HEIGHT)
                raw.FPDFPath_SetDrawMode(box, raw.FPDF_FILLMODE_NONE, True)
                raw.FPDFPage_InsertObject(self.page, box)
                self._text(cell, left + 8, self.top + 8, 12, bold=row is rows[0])
        self.top -= 16

    def _text(self, text: str, left: float, baseline: float, size: int, bold: bool = False) -> None:
        font = b"Helvetica-Bold" if bold else b"Helvetica"
        item = raw.FPDFPageObj_NewTextObj(self.document, font, size)
        encoded = f"{text}\0".encode("utf-16-le")
        raw.FPDFText_SetText(item, ctypes.cast(encoded, raw.FPDF_WIDESTRING))
        raw.FPDFPageObj_Transform(item, 1, 0, 0, 1, left, baseline)
        raw.FPDFPage_InsertObject(self.page, item)


if __name__ == "__main__":
    with pdfium.PdfDocument.new() as document:
        for blocks in PAGES:
            canvas = Canvas(document)
            for kind, content in blocks:
                getattr(canvas, kind)(content)
            canvas.page.gen_content()
        document.save(Path(__file__).parent / "documents" / "harvest.pdf")
