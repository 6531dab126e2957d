"""Pages of PDFs and TIFFs: how they look, their text, and how they are counted and chosen."""

import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from benchmarks.support.costly_requests import pdf_of, pdf_stream
from foveate import RequestError
from foveate.processors.errors import ErrorCode
from foveate.processors.media.images import open_image
from foveate.processors.media.pages import Page, PageRanges, count_pages
from foveate.processors.media.sources import ImageLimits
from tests.support.checkpoints.recipes import SHARED
from tests.support.pdfs import FONT, encrypted_pdf, pdf, rendered, text_at, text_pdf
from tests.support.pictures import encoded, picture
from tests.support.server import data_url

LIMITS = ImageLimits()
RED_CORNER = b"1 0 0 rg 0 80 40 20 re f"  # at the top left of a page of 200x100
REAL_FILES = SHARED.parent / "pdfs"


def pixels(document, number=1, dpi=72):
    return np.asarray(open_image(Page(document, number, dpi), LIMITS).decode())


def text_of(document, number=1):
    return open_image(Page(document, number), LIMITS).read_text()


def red_corner():
    expected = np.full((100, 200, 3), 255, np.uint8)
    expected[:20, :40] = 255, 0, 0
    return expected


@pytest.mark.parametrize("turns", range(4))
def test_a_page_is_turned_clockwise(turns):
    content = pdf(RED_CORNER, page=b"/Rotate %d" % (90 * turns))
    np.testing.assert_array_equal(pixels(content), np.rot90(red_corner(), -turns))


def test_only_the_crop_box_is_shown_and_read():
    drawing = text_at(120, 10, "outside") + RED_CORNER
    content = pdf(drawing, page=b"/CropBox[10 50 110 100]/Rotate 90")
    np.testing.assert_array_equal(pixels(content), np.rot90(red_corner()[:50, 10:110], -1))
    assert text_of(content) == ""


@pytest.mark.parametrize(("flags", "is_shown"), [(0, True), (2, False), (32, False)])
def test_an_annotation_is_shown_unless_it_is_hidden(flags, is_shown):
    look = pdf_stream(b"1 0 0 rg 0 0 40 20 re f", b"/Subtype/Form/BBox[0 0 40 20]")
    stamp = b"/Annots[<</Subtype/Stamp/F %d/Rect[0 80 40 100]/AP<</N 3 0 R>>>>]" % flags
    expected = red_corner() if is_shown else 255
    np.testing.assert_array_equal(pixels(pdf(b"", page=stamp, objects=[look])), expected)


@pytest.mark.parametrize("value", [b"Alice", b""])
def test_a_form_field_shows_its_value_and_no_tint(value):
    field = b"<</Subtype/Widget/FT/Tx/T(name)/V(%b)/DA(/F 20 Tf 0 g)/Rect[0 60 100 100]>>" % value
    form = b"/AcroForm<</Fields[3 0 R]/NeedAppearances true/DR%b>>" % FONT
    shown = pixels(pdf(b"", page=b"/Annots[3 0 R]", catalog=form, objects=[field]))
    assert (shown[:40, :100].min() < 64) == bool(value)
    assert (shown[40:] == 255).all() and (shown[:40, 70:] == 255).all()


def test_every_source_gives_the_pixels_of_pypdfium2(tmp_path):
    content = text_pdf("One", "Two", "Three")
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    path.write_bytes(content)
    for source in (content, bytearray(content), path, str(path), path.as_uri(), data_url(content)):
        assert count_pages(source, LIMITS) == 3
        page = pickle.loads(pickle.dumps(Page(source, 2, 100)))
        image = open_image(page, LIMITS).decode()
        np.testing.assert_array_equal(image, rendered(content, 100)[1])


def test_a_file_that_is_replaced_is_read_again(tmp_path):
    for text in ("One", "Two"):
        (tmp_path / "new").write_bytes(text_pdf(text))
        (tmp_path / "new").replace(tmp_path / "a.pdf")
        assert text_of(tmp_path / "a.pdf") == text


def test_the_signature_may_follow_junk_but_not_an_images_own():
    assert text_of(b"HTTP/1.1 200 OK\r\n\r\n" + text_pdf("One")) == "One"
    photo = encoded(picture(30, 20), "JPEG", comment="from %PDF-1.7")
    assert open_image(photo, LIMITS).size == (30, 20)


@pytest.mark.parametrize(
    ("paper", "size"),
    [((595, 842), (1189, 1682)), ((5950, 8420), (1189, 1682)), ((14400, 1), (8192, 1))],
)
def test_the_default_size_depends_only_on_the_shape(paper, size):
    assert open_image(Page(pdf(b"", size=paper), 1), LIMITS).decode().size == size


LEFT = text_at(10, 70, "left one") + text_at(10, 58, "left two")
RIGHT = text_at(110, 70, "right one") + text_at(110, 58, "right two")
HEADING = text_at(10, 92, "top", 6)
FOOTER = text_at(150, 5, "end", 6)
# Each turns the drawing so that the page's /Rotate makes it upright again.
TURNED = {
    0: b"1 0 0 1 0 0",
    90: b"0 1 -1 0 200 0",
    180: b"-1 0 0 -1 200 200",
    270: b"0 -1 1 0 0 200",
}


@pytest.mark.parametrize("angle", TURNED)
@pytest.mark.parametrize(
    "drawing",
    [HEADING + LEFT + RIGHT + FOOTER, FOOTER + LEFT + RIGHT + HEADING],
    ids=["in order", "out of order"],
)
def test_text_is_in_reading_order(drawing, angle):
    content = pdf(TURNED[angle] + b" cm " + drawing, page=b"/Rotate %d" % angle, size=(200, 200))
    expected = ["top", "left one", "left two", "right one", "right two", "end"]
    assert text_of(content).split("\n") == expected


def test_a_word_that_is_split_over_lines_is_joined():
    assert text_of(pdf(text_at(10, 70, "a docu-") + text_at(10, 58, "ment"))) == "a document"


def claiming(count):
    tree = b"<</Type/Pages/Kids[3 0 R]/Count %d>>" % count
    return pdf_of([b"<</Type/Catalog/Pages 2 0 R>>", tree, b"<</Type/Page/Parent 2 0 R>>"])


def test_a_bad_document_gives_its_own_cause():
    """In one test, because PDFium keeps the last document's error."""
    for page, code, message in [
        (Page(encrypted_pdf(), 1), ErrorCode.ENCRYPTED_DOCUMENT, "needs a password"),
        (Page(pdf(), 1), ErrorCode.INVALID_DOCUMENT, "no pages"),
        (Page(text_pdf("One")[:60], 1), ErrorCode.INVALID_DOCUMENT, "damaged or cut off"),
        (Page(claiming(3), 2), ErrorCode.INVALID_DOCUMENT, "page 2 of"),
        (Page(text_pdf("One"), 2), ErrorCode.BAD_PARAMETERS, "no page 2"),
        (Page(encoded(picture(9, 9)), 2), ErrorCode.BAD_PARAMETERS, "no page 2"),
        (Page(pdf(b"", size=(14400, 14400)), 1, 300), ErrorCode.IMAGE_TOO_LARGE, "Lower dpi"),
    ]:
        with pytest.raises(RequestError, match=message) as refused:
            open_image(page, LIMITS).decode()
        assert refused.value.code is code
    with pytest.raises(RequestError, match="over 100,000 pages"):
        count_pages(claiming(1_000_000), LIMITS)


def test_a_document_keeps_to_the_limits_on_files(tmp_path):
    (tmp_path / "allowed").mkdir()
    (tmp_path / "a.pdf").write_bytes(text_pdf("One"))
    (tmp_path / "allowed" / "link.pdf").symlink_to(tmp_path / "a.pdf")
    page = Page(tmp_path / "allowed" / "link.pdf", 1)
    open_image(page, LIMITS)  # so that a subprocess has it open
    for limits, message in [
        (ImageLimits(local_root=tmp_path / "allowed"), "outside allowed_local_media_path"),
        (ImageLimits(max_bytes=100), "max_image_bytes"),
    ]:
        with pytest.raises(RequestError, match=message):
            open_image(page, limits)
        with pytest.raises(RequestError, match=message):
            count_pages(page.document, limits)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_each_page_of_a_tiff_has_its_own_size_mode_and_orientation(options, tmp_path):
    path = tmp_path / "scan.tif"
    grey = picture(20, 30, 1).convert("L")
    frames = [(picture(40, 30), {}), (picture(4, 3), {254: 1}), (grey, {274: 6})]  # 254: thumbnail
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for image, tags in frames:
            image.save(file, "TIFF", tiffinfo=tags, **options)
            file.newFrame()
    for source in (path, path.read_bytes()):
        assert count_pages(source, LIMITS) == 2
        np.testing.assert_array_equal(pixels(source, 1), frames[0][0])
        np.testing.assert_array_equal(pixels(source, 2), np.rot90(grey.convert("RGB"), -1))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tiff_that_is_cut_off_loses_only_its_last_page():
    first = picture(40, 30)
    content = encoded(first, "TIFF", save_all=True, append_images=[first])
    content = content[: len(content) // 2 + 12]
    assert count_pages(content, LIMITS) == 2
    np.testing.assert_array_equal(pixels(content, 1), first)
    with pytest.raises(RequestError, match=r"page 2 of.*damaged"):
        pixels(content, 2)


def test_a_tiff_whose_directories_form_a_loop_ends():
    content = bytearray(encoded(Image.new("L", (4, 4)), "TIFF"))
    (tags,) = struct.unpack_from("<H", content, 8)
    struct.pack_into("<I", content, 10 + 12 * tags, 8)
    assert count_pages(content, LIMITS) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1-3,7,10-", [1, 2, 3, 7, 10, 11]),
        (" 5 , 2 - 3,3, -2", [1, 2, 3, 5]),
        ("9-999999999,10", [9, 10, 11]),
        ("12-", []),
        (4, [4]),
    ],
)
def test_page_ranges(text, expected):
    assert PageRanges.parse(text).select(11) == expected


@pytest.mark.parametrize("text", ["", "0", "3-1", "1,,2", "-", "1 2", "1-2-3", "a", -2, 1.5, True])
def test_malformed_page_ranges(text):
    with pytest.raises(RequestError, match="pages must be like"):
        PageRanges.parse(text)


def test_naming_a_page_imports_neither_torch_nor_pdfium():
    program = "import sys, foveate.processors.media.pages; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "PIL" in modules and not {"torch", "pypdfium2"} & set(modules)


@pytest.mark.skipif(not REAL_FILES.is_dir(), reason="needs the PDFs in ../shared/pdfs")
def test_real_files_give_their_pages_or_a_cause():
    counts = {}
    for path in REAL_FILES.glob("*.pdf"):
        try:
            counts[path.stem] = count_pages(path, LIMITS)
        except RequestError as error:
            assert error.code is ErrorCode.ENCRYPTED_DOCUMENT and "password" in path.stem
            continue
        assert all(pixels(path, n + 1).min() < 128 for n in range(counts[path.stem]))
    assert counts["pdflatex-4-pages"] == 4
    footnotes = "1 2021 estimate\n2 2020 estimate\n3 2020 estimate"  # drawn from the last one up
    assert text_of(REAL_FILES / "google-doc-document.pdf").endswith(footnotes)
