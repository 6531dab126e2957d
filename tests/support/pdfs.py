"""Writes small PDFs, and renders them with pypdfium2's own interface."""

import pypdfium2

from benchmarks.support.costly_requests import pdf_of, pdf_stream

FONT = b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"


def pdf(*drawings, page=b"", catalog=b"", trailer=b"", size=(200, 100), objects=()):
    """A page for each content stream. `page` has further entries, and `objects` count from 3."""
    first = 3 + len(objects)
    kids = b" ".join(b"%d 0 R" % (first + 2 * index) for index in range(len(drawings)))
    bodies = [
        b"<</Type/Catalog/Pages 2 0 R%b>>" % catalog,
        b"<</Type/Pages/Kids[%b]/Count %d/MediaBox[0 0 %d %d]>>" % (kids, len(drawings), *size),
        *objects,
    ]
    for drawing in drawings:
        entries = b"/Resources%b/Contents %d 0 R%b" % (FONT, len(bodies) + 2, page)
        bodies += [b"<</Type/Page/Parent 2 0 R%b>>" % entries, pdf_stream(drawing)]
    return pdf_of(bodies, trailer)


def text_at(x, y, text, points=10):
    return b"BT /F %d Tf %d %d Td (%b) Tj ET " % (points, x, y, text.encode())


def text_pdf(*texts, **options):
    return pdf(*(text_at(20, 40, text, 40) for text in texts), **options)


def encrypted_pdf():
    """The empty password does not match these hashes."""
    keys = b"/O<%b>/U<%b>" % (b"12" * 32, b"34" * 32)
    trailer = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4%b>>/ID[<00><00>]" % keys
    return text_pdf("Secret", trailer=trailer)


def rendered(content, dpi):
    with pypdfium2.PdfDocument(content) as document:
        return [page.render(dpi / 72).to_pil().convert("RGB") for page in document]
