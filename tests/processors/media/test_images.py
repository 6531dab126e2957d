"""The image loader: every kind of source gives the same pixels, and bad input a clear error."""

import base64
import io
import struct
import threading
import time
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageSequence

from foveate import RequestError
from foveate.processors.media.images import open_image
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.sources import ImageLimits
from tests.support.pictures import encoded, picture

PICTURE = picture(48, 32)
UPRIGHT = np.asarray(PICTURE)
# How a camera stores an upright picture under each orientation, from the EXIF standard's table.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
# Each format at its best quality, and the mean error that this leaves.
FORMATS = {
    "PNG": ({}, 0),
    "TIFF": ({}, 0),
    "WEBP": ({"lossless": True}, 0),
    "JPEG": ({"quality": 100, "subsampling": 0}, 1),
    "AVIF": ({"quality": 100, "subsampling": "4:4:4"}, 1),
    "HEIF": ({"quality": -1, "chroma": 444}, 1),
}


def load(source, **limits):
    opened = open_image(source, ImageLimits(**limits))
    image = opened.decode()
    assert (image.mode, image.size) == ("RGB", opened.size)
    return np.asarray(image)


def save(image, file_format, **options):
    options |= FORMATS.get(file_format, ({},))[0]
    if file_format != "HEIF":
        return encoded(image, file_format, **options)
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, **options)
    return buffer.getvalue()


def all_sources(content, path):
    path.write_bytes(content)
    is_heic = content[4:11] == b"ftyphei"
    return [
        content,
        path,
        str(path),
        path.as_uri(),
        "data:image/png;base64," + base64.b64encode(content).decode(),
        {"bytes": None, "path": str(path)},
        (pillow_heif.HeifImageFile if is_heic else Image.open)(io.BytesIO(content)),
    ]


def assert_decodes_to(content, expected, tmp_path, error=0):
    first, *others = map(load, all_sources(content, tmp_path / "wrong extension.GIF"))
    assert first.shape == expected.shape
    assert np.abs(first.astype(int) - expected).mean() <= error
    for pixels in others:
        np.testing.assert_array_equal(pixels, first)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("file_format", FORMATS)
def test_every_orientation_comes_out_upright(file_format, orientation, tmp_path):
    stored = Image.fromarray(STORED[orientation](UPRIGHT))
    content = save(stored, file_format, exif=exif(orientation))
    assert_decodes_to(content, UPRIGHT, tmp_path, FORMATS[file_format][1])


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
def test_a_callers_image_is_rotated_once_when_reused(file_format):
    content = save(Image.fromarray(STORED[6](UPRIGHT)), file_format, exif=exif(6))
    image = Image.open(io.BytesIO(content))
    for source in (image, image, image.copy(), image.convert("RGBA")):
        np.testing.assert_array_equal(load(source), UPRIGHT)


def test_exif_after_a_pngs_pixels(tmp_path):
    plain = encoded(Image.fromarray(STORED[8](UPRIGHT)))
    late = plain[:-12] + png_chunk(b"eXIf", exif(8).removeprefix(b"Exif\0\0")) + plain[-12:]
    assert_decodes_to(late, UPRIGHT, tmp_path)


def test_damaged_exif_is_ignored(tmp_path):
    assert_decodes_to(save(PICTURE, "JPEG", exif=b"Exif\0\0rubbish"), UPRIGHT, tmp_path, 1)


def test_transparency_becomes_white(tmp_path):
    rgba = np.array([[[200, 0, 50, 0], [200, 0, 50, 255], [200, 0, 50, 51]]], np.uint8)
    on_white = np.array([[[255, 255, 255], [200, 0, 50], [244, 204, 214]]])
    for file_format in ("PNG", "WEBP", "TIFF"):
        assert_decodes_to(save(Image.fromarray(rgba), file_format), on_white, tmp_path)
    np.testing.assert_array_equal(load(rgba), on_white)
    grey = on_white[..., :1].repeat(3, -1)
    assert_decodes_to(encoded(Image.fromarray(rgba[..., ::3])), grey, tmp_path)

    palette = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    palette.putpalette([0, 0, 0, 200, 0, 50, 244, 204, 214])
    for file_format in ("PNG", "GIF"):
        assert_decodes_to(encoded(palette, file_format, transparency=0), on_white, tmp_path)
    assert_decodes_to(encoded(palette.convert("RGB"), transparency=(0, 0, 0)), on_white, tmp_path)


def test_16_bit_grey_is_scaled(tmp_path):
    deep = np.array([[0, 257, 32896, 65535]], np.uint16)
    expected = np.array([[0, 1, 128, 255]])[..., None].repeat(3, -1)
    for file_format in ("PNG", "TIFF"):
        assert_decodes_to(encoded(Image.fromarray(deep), file_format), expected, tmp_path)
    big_endian = Image.frombytes("I;16B", (4, 1), deep.astype(">u2").tobytes())
    for source in (deep, big_endian, Image.fromarray(deep).convert("I")):
        np.testing.assert_array_equal(load(source), expected)


def test_other_modes_and_formats(tmp_path):
    grey = UPRIGHT[..., :1].repeat(3, -1)
    cmyk = np.concatenate([255 - UPRIGHT, np.zeros((32, 48, 1), np.uint8)], -1)
    inks = Image.frombytes("CMYK", (48, 32), cmyk.tobytes())
    assert_decodes_to(save(inks, "TIFF"), UPRIGHT, tmp_path)
    assert_decodes_to(save(inks, "JPEG"), UPRIGHT, tmp_path, 1)
    assert_decodes_to(save(PICTURE, "BMP"), UPRIGHT, tmp_path)
    assert_decodes_to(encoded(Image.fromarray(grey[..., 0])), grey, tmp_path)
    assert_decodes_to(encoded(Image.fromarray(grey[..., 0] > 99)), (grey > 99) * 255, tmp_path)
    assert np.abs(load(PICTURE.convert("YCbCr")).astype(int) - UPRIGHT).max() <= 3


def test_arrays():
    planes = torch.tensor(UPRIGHT).permute(2, 0, 1)
    for array in (UPRIGHT, UPRIGHT / 255, UPRIGHT.astype(int), UPRIGHT.astype("f4"), planes):
        np.testing.assert_array_equal(load(array), UPRIGHT)


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(file_format, tmp_path):
    red, blue = (Image.new("RGB", (8, 6), colour) for colour in ("red", "blue"))
    content = save(red, file_format, save_all=True, append_images=[blue])
    assert Image.open(io.BytesIO(content)).n_frames == 2
    assert_decodes_to(content, np.asarray(red), tmp_path)


def test_a_tiff_of_several_pages_is_refused_with_a_fix_that_works(tmp_path):
    second = picture(20, 30, 1)
    content = save(PICTURE, "TIFF", save_all=True, append_images=[second])
    for source in all_sources(content, tmp_path / "scan.tif"):
        with pytest.raises(RequestError, match="TIFF of 2 pages"):
            load(source)
    pages = [page.copy() for page in ImageSequence.Iterator(Image.open(io.BytesIO(content)))]
    np.testing.assert_array_equal(load(pages[1]), second)


@pytest.mark.parametrize("file_format", [*FORMATS, "BMP", "GIF"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_an_error(file_format):
    content = save(picture(128, 96), file_format)
    for length in (3, 20, len(content) // 2, len(content) * 9 // 10):
        with pytest.raises(RequestError, match="damaged"):
            load(content[:length])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it is empty"),
        (b"<html>404</html>", "not a JPEG, PNG"),
        (b"%PDF-1.7", "the PDF is damaged"),
        (encoded(PICTURE, "EPS"), "not a JPEG, PNG"),
        (encoded(PICTURE, "PPM"), "not a JPEG, PNG"),
        ("no/such/file.png", "No such file"),
        (".", "not a file"),
        ("data:image/png;base64,???", "malformed"),
        ("ftp://localhost/a.png", "Cannot fetch ftp"),
        (None, "not null"),
        (np.zeros((2, 8, 8, 3)), "several images as a list"),
        (np.zeros((0, 8, 3)), "no pixels"),
        (np.full((8, 8), -1.0), "Give plain pixels"),
        (np.full((8, 8), np.nan), "Give plain pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_source_gives_a_clear_error(source, message):
    with pytest.raises(RequestError, match=message):
        load(source)


def test_limits_are_checked_from_the_header(tmp_path):
    def header_only(side):
        header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"")

    pillows_limit = Image.MAX_IMAGE_PIXELS
    assert open_image(header_only(16000), ImageLimits()).size == (16000, 16000)
    with pytest.raises(RequestError, match=r"256,000,000 pixels.*max_image_pixels"):
        open_image(header_only(16001), ImageLimits())
    assert pillows_limit == Image.MAX_IMAGE_PIXELS

    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(128 * 2**20 + 1)
    with pytest.raises(RequestError, match="max_image_bytes"):
        load(tmp_path / "huge.png")
    for source in (PICTURE, UPRIGHT, encoded(PICTURE)):
        with pytest.raises(RequestError, match="48x32 is over the limit of 1,535"):
            load(source, max_pixels=48 * 32 - 1)


def test_a_link_cannot_lead_out_of_the_allowed_folder(tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    PICTURE.save(allowed / "inside.png")
    PICTURE.save(tmp_path / "outside.png")
    (allowed / "link.png").symlink_to(tmp_path / "outside.png")
    np.testing.assert_array_equal(load(allowed / "inside.png", local_root=allowed), UPRIGHT)
    for name in ("link.png", "../outside.png"):
        with pytest.raises(RequestError, match="outside allowed_local_media_path"):
            load(allowed / name, local_root=allowed)


def test_urls(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    PICTURE.save(tmp_path / "a b.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        np.testing.assert_array_equal(load(f"{base}/a b.png"), UPRIGHT)
        with pytest.raises(RequestError, match="max_image_bytes"):
            load(f"{base}/a%20b.png", max_bytes=100)
        with pytest.raises(RequestError, match="404") as caught:
            load(f"{base}/missing.png?signature=secret")
        assert "secret" not in str(caught.value)
        server.shutdown()


def test_decoded_pixels_stay_within_their_budget_and_a_larger_image_runs_alone():
    budget = PixelBudget(100)
    holding = []
    seen = []

    def decode(pixels):
        with budget.hold(pixels):
            holding.append(pixels)
            seen.append(list(holding))
            time.sleep(0.02)
            holding.remove(pixels)

    threads = [threading.Thread(target=decode, args=(n,)) for n in [40] * 6 + [500] + [40] * 6]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 13
    assert {tuple(held) for held in seen} == {(40,), (40, 40), (500,)}
