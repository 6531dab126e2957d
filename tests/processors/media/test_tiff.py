"""TIFF files written by hand from the TIFF 6.0 specification come out as it defines them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from foveate import RequestError
from tests.processors.media.test_images import STORED, UPRIGHT, assert_decodes_to, exif, load
from tests.support.pictures import encoded

RAMP = np.linspace(0, 1, 16).reshape(2, 8)  # multiples of 1/15, which 4 bits hold exactly
layouts = pytest.mark.parametrize(
    "layout",
    [{"order": order, "deflate": deflate} for order in "<>" for deflate in (False, True)],
    ids=["II", "II deflate", "MM", "MM deflate"],
)


def tiff(strips, size, tags, order="<", deflate=False):
    """One directory, with a strip for each plane."""
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    lengths = [len(strip) for strip in strips]
    tags = {
        Tag.ImageWidth: [size[0]],
        Tag.ImageLength: [size[1]],
        Tag.Compression: [8 if deflate else 1],
        Tag.StripOffsets: [8 + sum(lengths[:n]) for n in range(len(strips))],
        Tag.StripByteCounts: lengths,
        Tag.SamplesPerPixel: [len(tags[Tag.BitsPerSample])],
    } | tags
    body = b"".join(strips) + bytes(sum(lengths) % 2)
    entries = b""
    for tag, values in sorted(tags.items()):
        data = struct.pack(f"{order}{len(values)}H", *values).ljust(4, b"\0")
        if len(data) > 4:
            data, body = struct.pack(f"{order}I", 8 + len(body)), body + data
        entries += struct.pack(f"{order}HHI", tag, 3, len(values)) + data
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def packed(values, bits, order="<"):
    if bits in (16, 32):
        return values.astype(f"{order}u{bits // 8}").tobytes()
    digits = values.astype(int)[..., None] >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(values), -1), axis=1).tobytes()


def as_rgb(shades):
    return np.rint(255 * shades)[..., None].repeat(3, -1)


@layouts
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16, 32])
def test_unsigned_grey(bits, white_is_zero, layout):
    top = 2**bits - 1
    values = np.rint(RAMP * top)
    tags = {Tag.BitsPerSample: [bits], Tag.PhotometricInterpretation: [int(not white_is_zero)]}
    content = tiff([packed(values, bits, layout["order"])], (8, 2), tags, **layout)
    if layout["order"] == ">" and bits in (12, 32):  # Pillow has no mode for these
        with pytest.raises(RequestError, match="Save it as 8-bit or 16-bit"):
            load(content)
        return
    shades = 1 - values / top if white_is_zero else values / top
    np.testing.assert_array_equal(load(content), as_rgb(shades))


@layouts
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("i2", 255), ("i4", 65535)])
def test_float_and_signed_grey(dtype, white, white_is_zero, layout):
    values = (RAMP * white + (0.5 if white > 1 else 0)).astype(layout["order"] + dtype)
    tags = {
        Tag.BitsPerSample: [8 * values.itemsize],
        Tag.SampleFormat: [3 if dtype == "f4" else 2],
        Tag.PhotometricInterpretation: [int(not white_is_zero)],
    }
    content = tiff([values.tobytes()], (8, 2), tags, **layout)
    np.testing.assert_array_equal(load(content), as_rgb(1 - RAMP if white_is_zero else RAMP))


@pytest.mark.parametrize("dtype", ["i1", "<i2"])
def test_negative_samples_are_refused(dtype):
    values = np.array([[-100, 100]], dtype)
    tags = {
        Tag.BitsPerSample: [8 * values.itemsize],
        Tag.SampleFormat: [2],
        Tag.PhotometricInterpretation: [1],
    }
    with pytest.raises(RequestError, match="from -100 to 100"):
        load(tiff([values.tobytes()], (2, 1), tags))


def test_white_is_zero_from_every_kind_of_source(tmp_path):
    tags = {Tag.BitsPerSample: [16], Tag.PhotometricInterpretation: [0]}
    content = tiff([packed(np.rint(RAMP * 65535), 16)], (8, 2), tags)
    assert_decodes_to(content, as_rgb(1 - RAMP), tmp_path)


@layouts
def test_white_is_zero_leaves_alpha_alone(layout):
    tags = {Tag.BitsPerSample: [8, 8], Tag.PhotometricInterpretation: [0], Tag.ExtraSamples: [2]}
    content = tiff([bytes([255, 255, 255, 0, 204, 255])], (3, 1), tags, **layout)
    np.testing.assert_array_equal(load(content), as_rgb(np.array([[0, 1, 0.2]])))


@layouts
@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("space", ["RGB", "RGBA", "CMYK"])
def test_colour(space, bits, planes, layout):
    full = np.full((32, 48, 1), 255)
    channels = {"RGB": [UPRIGHT], "RGBA": [UPRIGHT, full], "CMYK": [255 - UPRIGHT, 0 * full]}
    values = np.concatenate(channels[space], -1).astype(int)
    values = values * 256 + 128 if bits == 16 else values
    tags = {
        Tag.BitsPerSample: [bits] * len(space),
        Tag.PhotometricInterpretation: [5 if space == "CMYK" else 2],
        Tag.PlanarConfiguration: [2 if planes else 1],
    } | ({Tag.ExtraSamples: [2]} if space == "RGBA" else {})
    parts = values.transpose(2, 0, 1) if planes else [values]
    strips = [packed(part, bits, layout["order"]) for part in parts]
    np.testing.assert_array_equal(load(tiff(strips, (48, 32), tags, **layout)), UPRIGHT)


@pytest.mark.parametrize("bits", [1, 8, 16])
def test_grey_in_a_separate_plane(bits):
    values = np.rint(RAMP) * (2**bits - 1)
    tags = {
        Tag.BitsPerSample: [bits],
        Tag.PhotometricInterpretation: [0],
        Tag.PlanarConfiguration: [2],
    }
    content = tiff([packed(values, bits)], (8, 2), tags)
    np.testing.assert_array_equal(load(content), as_rgb(1 - np.rint(RAMP)))


@pytest.mark.parametrize("scale", [257, 1])
def test_a_colour_map_of_16_or_8_bits(scale):
    colours = np.array([[200, 0, 50], [10, 255, 90]])
    tags = {
        Tag.BitsPerSample: [1],
        Tag.PhotometricInterpretation: [3],
        Tag.ColorMap: (colours.T.ravel() * scale).tolist(),
    }
    np.testing.assert_array_equal(load(tiff([b"\x40"], (2, 1), tags)), colours[None])


@layouts
@pytest.mark.parametrize("subsampling", [{}, {Tag.YCbCrSubSampling: [2, 2]}])
def test_subsampled_ycbcr(subsampling, layout):
    """2 by 2 is the default. A data unit is four lumas, then Cb and Cr."""
    tags = {Tag.BitsPerSample: [8] * 3, Tag.PhotometricInterpretation: [6]} | subsampling
    content = tiff([bytes([0, 51, 102, 255, 128, 128])], (2, 2), tags, **layout)
    np.testing.assert_array_equal(load(content), as_rgb(np.array([[0, 0.2], [0.4, 1]])))


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "packbits"])
@pytest.mark.parametrize("mode", ["YCbCr", "LAB", "CMYK", "RGBX", "P", "PA", "LA", "L"])
def test_the_modes_that_pillow_writes(mode, compression):
    colours = np.array([[[0] * 3, [119] * 3, [255] * 3]], np.uint8).repeat(2, 0).repeat(2, 1)
    image = Image.fromarray(colours)
    image = image.quantize().convert(mode) if "P" in mode else image.convert(mode)
    pixels = load(encoded(image, "TIFF", compression=compression))
    assert np.abs(pixels.astype(int) - colours).max() <= 2


def test_an_orientation_that_is_only_in_xmp(tmp_path):
    stored = Image.fromarray(STORED[6](UPRIGHT))
    content = encoded(stored, "TIFF", tiffinfo={Tag.XMLPacket: b'<x tiff:Orientation="6"/>'})
    assert_decodes_to(content, UPRIGHT, tmp_path)


def test_a_callers_rotated_fax_keeps_its_shape_when_reused():
    image = Image.open(
        io.BytesIO(encoded(Image.new("1", (204, 196)), "TIFF", dpi=(204, 98), exif=exif(6)))
    )
    assert load(image).shape == load(image).shape == (204, 408, 3)
