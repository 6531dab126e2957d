"""Metadata changes an image as its format defines, and Pillow's globals do not change it at all."""

import base64
import io
import pickle
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, PngImagePlugin
from transformers.image_transforms import convert_to_rgb

from foveate import RequestError
from tests.processors.media.test_images import (
    FORMATS,
    PICTURE,
    STORED,
    UPRIGHT,
    all_sources,
    assert_decodes_to,
    exif,
    load,
    png_chunk,
    save,
)
from tests.support.pictures import encoded, picture

BIG = b" " * 2**21
XMP = b"XML:com.adobe.xmp\0"


def with_chunk(content, chunk, is_late):
    """Inserts a chunk before IEND, or else after IHDR."""
    at = -12 if is_late else 33
    return content[:at] + chunk + content[at:]


def page(size):
    """Black in the top left quarter, and otherwise white."""
    pixels = np.full(size[::-1], 255, np.uint8)
    pixels[: size[1] // 2, : size[0] // 2] = 0
    return pixels


@pytest.mark.parametrize(
    ("file_format", "mode"),
    [("TIFF", "1"), ("TIFF", "RGB"), ("PNG", "1"), ("PNG", "RGB"), ("BMP", "1"), ("JPEG", "L")],
)
@pytest.mark.parametrize("dpi", [(204, 98), (204, 196), (204, 391), (100, 200), (600, 300)])
def test_a_square_inch_comes_out_square(dpi, file_format, mode, tmp_path):
    content = save(Image.fromarray(page(dpi)).convert(mode), file_format, dpi=dpi)
    expected = page((max(dpi), max(dpi)))[..., None].repeat(3, -1)
    assert_decodes_to(content, expected, tmp_path, error=2)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("file_format", ["TIFF", "PNG", "JPEG"])
def test_the_densities_belong_to_the_stored_axes(file_format, orientation, tmp_path):
    upright = page((120, 80))
    stored = Image.fromarray(STORED[orientation](upright)[::2])
    content = save(stored, file_format, dpi=(200, 100), exif=exif(orientation))
    assert_decodes_to(content, upright[..., None].repeat(3, -1), tmp_path, error=2)


def test_a_pixel_shape_without_a_unit():
    image = Image.new("L", (30, 20))
    wide_pixels = png_chunk(b"pHYs", struct.pack(">IIB", 1, 2, 0))
    assert load(with_chunk(encoded(image), wide_pixels, False)).shape == (20, 60, 3)
    tags = {"resolution_unit": 1, "x_resolution": 1, "y_resolution": 2}
    assert load(encoded(image, "TIFF", **tags)).shape == (20, 60, 3)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "BMP"])
@pytest.mark.parametrize(
    "dpi", [(0, 0), (1, 2), (72, 1), (300, 0), (96, 72), (300, 72), (300, 299), (65535, 300)]
)
def test_junk_densities_change_nothing(dpi, file_format):
    expected = load(save(PICTURE, file_format))
    np.testing.assert_array_equal(load(save(PICTURE, file_format, dpi=dpi)), expected)


def test_a_colour_jpeg_is_stretched_only_at_a_fax_resolution():
    assert load(save(PICTURE, "JPEG", dpi=(300, 150))).shape == UPRIGHT.shape
    assert load(save(Image.new("RGB", (204, 98)), "JPEG", dpi=(204, 98))).shape == (204, 204, 3)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"iTXt", XMP + b"\1\0\0\0" + zlib.compress(BIG)),
        png_chunk(b"zTXt", b"workflow\0\0" + zlib.compress(BIG)),
        png_chunk(b"zTXt", b"note\0\0" + zlib.compress(BIG[: 2**20])) * 70,
        png_chunk(b"iCCP", b"profile\0\0" + zlib.compress(BIG)),
        png_chunk(b"tEXt", b"note\0text")[:-4] + bytes(4),
        png_chunk(b"tEXt", b"interlace\0no") + png_chunk(b"tEXt", b"transparency\0none"),
    ],
    ids=["XMP", "text", "many texts", "ICC", "wrong checksum", "Pillow's keys"],
)
def test_ancillary_png_chunks_do_not_change_the_pixels(chunk, is_late):
    np.testing.assert_array_equal(load(with_chunk(encoded(PICTURE), chunk, is_late)), UPRIGHT)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("form", ["eXIf", "XMP", "ImageMagick"])
def test_an_orientation_in_large_png_metadata(form, is_late):
    data = exif(6) + BIG
    if form == "eXIf":  # with its directory at the end
        data = exif(6)[6:]
        chunk = png_chunk(b"eXIf", data[:4] + struct.pack(">I", 8 + len(BIG)) + BIG + data[8:])
    elif form == "XMP":
        text = BIG + b"<tiff:Orientation>6</tiff:Orientation>"
        chunk = png_chunk(b"iTXt", XMP + b"\1\0\0\0" + zlib.compress(text))
    else:
        text = f"\nexif\n{len(data)}\n{data.hex()}\n".encode()
        chunk = png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(text))
    content = with_chunk(encoded(Image.fromarray(STORED[6](UPRIGHT))), chunk, is_late)
    np.testing.assert_array_equal(load(content), UPRIGHT)


@pytest.mark.parametrize("file_format", ["JPEG", "WEBP", "AVIF", "TIFF"])
def test_large_metadata_in_other_formats(file_format):
    extra = {} if file_format == "JPEG" else {"xmp": BIG}
    content = save(PICTURE, file_format, icc_profile=BIG, **extra)
    assert np.abs(load(content).astype(int) - UPRIGHT).mean() <= FORMATS[file_format][1]


def test_a_header_of_endless_parts_is_refused():
    jpeg = save(PICTURE, "JPEG")
    with pytest.raises(RequestError, match="header has over"):
        load(jpeg[:2] + b"\xff\xfe\0\2" * 10**5 + jpeg[2:])
    with pytest.raises(RequestError, match=r"has over .* chunks"):
        load(with_chunk(encoded(PICTURE), png_chunk(b"teSt", b"") * 2**18, False))


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (2, 0, b"\x60", [1], 170),
        (4, 0, b"\x5a", [5], 170),
        (16, 0, b"\x12\x34\xaa\xaa", [0x1234], 170),
        (16, 2, b"\x12\x34" * 3 + b"\x34\x34" * 3, [0x1234] * 3, 0x34),
    ],
)
def test_a_pngs_transparent_colour_at_each_depth(depth, colour_type, row, key, other):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0),
        b"tRNS": struct.pack(f">{len(key)}H", *key),
        b"IDAT": zlib.compress(b"\0" + row),
        b"IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(png_chunk, chunks, chunks.values()))
    np.testing.assert_array_equal(load(content), [[[255] * 3, [other] * 3]])


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_colour_profile_is_ignored_as_in_transformers(mode):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    content = save(PICTURE.convert(mode), "JPEG", icc_profile=swapped)
    np.testing.assert_array_equal(load(content), convert_to_rgb(Image.open(io.BytesIO(content))))


def test_a_float_image_that_overshoots_white_is_clipped():
    np.testing.assert_array_equal(load(np.array([[0, 0.2, 1.05]]))[0, :, 0], [0, 51, 255])


@pytest.mark.parametrize("orientation", STORED)
def test_an_image_of_many_blocks(orientation):
    upright = np.random.default_rng(0).integers(0, 256, (140, 4200), np.uint8)
    image = Image.fromarray(STORED[orientation](upright))
    image.info["exif"] = exif(orientation)
    np.testing.assert_array_equal(load(image)[..., 1], upright)


@pytest.mark.parametrize("file_format", [*FORMATS, "BMP", "GIF"])
def test_base64_without_a_prefix_is_refused_with_the_fix(file_format, tmp_path):
    for image in (picture(2, 2), picture(200, 200)):
        text = base64.b64encode(save(image, file_format)).decode()
        for source in (text, text.encode(), f"{tmp_path}/{text}"):
            with pytest.raises(RequestError, match="Put data:image/png;base64, before"):
                load(source)


@pytest.mark.parametrize("file_format", [*FORMATS, "BMP", "GIF"])
@pytest.mark.filterwarnings("error")
def test_pillows_limits_are_neither_applied_nor_changed(file_format, monkeypatch):
    changes = []

    class WatchedModule(type(Image)):
        def __setattr__(self, name, value):
            changes.append(name)
            super().__setattr__(name, value)

    content = save(PICTURE, file_format)
    expected = load(content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 1)
    Image.__class__ = WatchedModule
    try:
        with ThreadPoolExecutor(2) as threads:
            allowed = threads.submit(load, content)
            refused = threads.submit(load, content, max_pixels=100)
    finally:
        Image.__class__ = type(io)
    assert changes == ["__class__"]
    np.testing.assert_array_equal(allowed.result(), expected)
    assert "max_image_pixels" in str(refused.exception())


@pytest.mark.parametrize("file_format", [*FORMATS, "BMP", "GIF"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_an_error_whatever_the_application_allows(file_format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = save(picture(128, 96), file_format)
    assert load(content).shape == (96, 128, 3)
    with pytest.raises(RequestError, match="damaged"):
        load(content[: len(content) * 3 // 4])


@pytest.mark.parametrize("file_format", [*FORMATS, "BMP", "GIF"])
def test_a_callers_image_works_after_pickling_and_after_its_file_is_closed(file_format, tmp_path):
    content = save(PICTURE, file_format)
    with all_sources(content, tmp_path / "image")[-1] as image:
        pickled = pickle.dumps(image)
    for source in (image, pickle.loads(pickled)):
        np.testing.assert_array_equal(load(source), load(content))
