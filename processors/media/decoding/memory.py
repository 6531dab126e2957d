"""Upper bounds on the memory of decoding and resizing an image, from its header.

`python -m benchmarks.image_memory` compares them with measured peaks.
"""

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from foveate.processors.layout import Size
from foveate.processors.media.decoding import tiff
from foveate.processors.media.decoding.colour import BLOCK_PIXELS
from foveate.processors.media.decoding.geometry import Geometry

_RGB_BYTES = 4  # Pillow's size of a pixel with several channels
_NARROW_MODES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2, "I;16N": 2}
_BLOCK_BYTES = 48  # for each pixel of the block that is being converted
_SIDE_BYTES = 96  # for each row and column: row pointers, line buffers and resampling weights
_FIRST_PASS_BYTES = 90 * 2**20  # a resize's result after its first axis, for the largest images
# For each pixel, beside Pillow's image: the decoder's planes and canvases, and the copy it returns.
_DECODER_BYTES = {"WEBP": 12, "AVIF": 14}
_HEVC_BYTES = 2**25  # the decoder's own state
_RUN_LENGTH_BYTES = 3
_FILE_COPIES = 2
_BUFFER_BYTES = 2**22  # a decoder's tables and input buffer


def resize_bytes(size: Size) -> int:
    """The RGB image, the transposed copy that some families make, and the resize's own buffers."""
    rgb = _RGB_BYTES * size[0] * size[1]
    return 2 * rgb + min(2 * rgb, _FIRST_PASS_BYTES) + _SIDE_BYTES * sum(size)


def decode_bytes(image: Image.Image, geometry: Geometry, file_bytes: int) -> int:
    """The stages run in turn, and each frees its input, so only the largest counts."""
    if image._im is not None and not getattr(image, "tile", None):  # the caller has loaded it
        return resize_bytes(geometry.shown_size)
    pixels = image.width * image.height
    stored = _NARROW_MODES.get(image.mode, _RGB_BYTES) * pixels
    decoder = _decoder_bytes(image)
    converting = _RGB_BYTES * pixels + _BLOCK_BYTES * min(pixels, BLOCK_PIXELS)
    # These decoders keep their buffers until the image is freed.
    kept = decoder if image.format in ("WEBP", "AVIF") else 0
    if image.format in ("JPEG", "BMP", "GIF"):  # they read the file in pieces, but keep metadata
        file_bytes = min(file_bytes, _FILE_COPIES * _metadata_bytes(image))
    loading = stored + max(decoder + _FILE_COPIES * file_bytes, kept + converting)
    loading += _SIDE_BYTES * sum(image.size) + _BUFFER_BYTES
    return max(loading, resize_bytes(geometry.shown_size))


def _decoder_bytes(image: Image.Image) -> int:
    pixels = image.width * image.height
    if tiff.has_tags(image):
        return tiff.buffer_bytes(image)
    if isinstance(image, JpegImageFile):
        return _coefficient_bytes(image)
    if image.format == "HEIF":  # the planes, and their conversion to RGB
        sample_bytes = 2 if image.info.get("bit_depth", 8) > 8 else 1
        return 2 * max(len(image.getbands()), 3) * sample_bytes * pixels + _HEVC_BYTES
    if image.format == "BMP" and image.info.get("compression") in (1, 2):
        return _RUN_LENGTH_BYTES * pixels
    return _DECODER_BYTES.get(image.format or "", 0) * pixels


def _coefficient_bytes(jpeg: JpegImageFile) -> int:
    """With several scans, libjpeg holds two bytes for each sample of the whole image."""
    if not jpeg.info.get("progressive") and _first_scan_is_complete(jpeg):
        return 0
    samples = [across * down for _, across, down, _ in jpeg.layer]
    return 2 * jpeg.width * jpeg.height * sum(samples) // max(*samples, 1)


def _first_scan_is_complete(jpeg: JpegImageFile) -> bool:
    """After opening, the file is at the end of the first scan's header, which lists components."""
    if jpeg.fp is None:
        return True
    length = 6 + 2 * jpeg.layers
    jpeg.fp.seek(max(0, jpeg.fp.tell() - length - 2))
    return jpeg.fp.read(length + 2).startswith(b"\xff\xda" + length.to_bytes(2))


def _metadata_bytes(image: Image.Image) -> int:
    segments = getattr(image, "applist", ())
    return sum(len(data) for _, data in segments) + len(image.info.get("comment", b""))
