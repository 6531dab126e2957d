"""Measures the peak memory of decoding and resizing an image of each format and mode.

Run it on Linux, as `python -m benchmarks.image_memory [WIDTH HEIGHT] [CASE ...]`.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pillow_heif
import psutil
from PIL import Image

from foveate.processors.media.images import open_image
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.sources import ImageLimits


class Case(NamedTuple):
    file_format: str
    mode: str
    options: dict[str, Any]


_THREADS = 5
_TURNED = Image.Exif()
_TURNED[0x112] = 6
_ONE_STRIP = {"compression": "tiff_adobe_deflate", "strip_size": 2**31}
_FAST_AVIF = {"speed": 10, "subsampling": "4:4:4"}
_FAST_HEIF = {"chroma": 444, "enc_params": {"preset": "ultrafast"}}
CASES = {
    **{f"png-{mode}": Case("PNG", mode, {}) for mode in ("1", "I;16", "LA", "RGB", "RGBA")},
    "png-turned": Case("PNG", "RGBA", {"exif": _TURNED}),
    "threads": Case("PNG", "RGBA", {}),
    "gif": Case("GIF", "P", {"transparency": 0, "disposal": 2}),
    "bmp": Case("BMP", "RGB", {}),
    "jpeg": Case("JPEG", "RGB", {"exif": _TURNED}),
    "jpeg-progressive": Case("JPEG", "RGB", {"progressive": True, "subsampling": 0}),
    "jpeg-progressive-CMYK": Case("JPEG", "CMYK", {"progressive": True}),
    "tiff-fax": Case("TIFF", "1", {"compression": "group4", "dpi": (204, 196)}),
    **{f"tiff-{mode}": Case("TIFF", mode, _ONE_STRIP) for mode in ("F", "RGBA", "LAB", "YCbCr")},
    "tiff-turned": Case("TIFF", "CMYK", {"compression": "tiff_lzw", "exif": _TURNED}),
    "webp": Case("WEBP", "RGBA", {"method": 0}),
    "webp-lossless": Case("WEBP", "RGBA", {"lossless": True, "method": 0, "exif": _TURNED}),
    "avif": Case("AVIF", "RGBA", _FAST_AVIF),
    "heif": Case("HEIF", "RGBA", _FAST_HEIF),
    "heif-RGB": Case("HEIF", "RGB", _FAST_HEIF),
    "heif-deep-RGB": Case("HEIF", "RGB;16", _FAST_HEIF),
    "heif-deep": Case("HEIF", "RGBA;16", _FAST_HEIF),
}


def write(case: Case, size: tuple[int, int], path: Path) -> None:
    # Many colours, or the lossless encoders would choose a palette.
    ramp = Image.linear_gradient("L")
    bands = [ramp, ramp.rotate(90), ramp.rotate(180), ramp.rotate(270)]
    image = Image.merge("RGBA", bands)
    if case.file_format == "HEIF":
        data = image.convert(case.mode.removesuffix(";16")).resize(size).tobytes()
        if case.mode.endswith(";16"):
            data = Image.frombytes("L", (len(data), 1), data).convert("I;16").tobytes()
        pillow_heif.from_bytes(case.mode, size, data).save(path, **case.options)
        return
    image = image if case.mode in ("RGBA", "LA") else image.convert("RGB")
    image = image.convert("L") if case.mode == "I;16" else image
    image = image.convert(case.mode).resize(size, Image.Resampling.NEAREST)
    image.save(path, case.file_format, **case.options)


def measure(path: Path) -> dict[str, int]:
    """Resizes as Phi-3-vision does for an upright image, which takes the most memory."""
    before = psutil.Process().memory_info().rss
    opened = open_image(path, ImageLimits(max_pixels=2**40, memory_bytes=2**40))
    image = opened.decode()
    turned = image.transpose(Image.Transpose.TRANSPOSE)
    turned.resize((1344, 1344), Image.Resampling.BILINEAR)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"counted_bytes": opened.decode_bytes, "measured_bytes": peak - before}


def measure_threads(path: Path) -> dict[str, int]:
    """Threads decode in turn, within a budget for one image, and keep their small results."""
    before = psutil.Process().memory_info().rss
    opened = open_image(path, ImageLimits(max_pixels=2**40, memory_bytes=2**40))
    budget = PixelBudget(opened.decode_bytes)

    def decode(_: int) -> Image.Image:
        with budget.hold(opened.decode_bytes):
            return opened.decode().resize((512, 512), Image.Resampling.BILINEAR)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(decode, range(_THREADS)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"counted_bytes": opened.decode_bytes, "measured_bytes": peak - before}


def _in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main(arguments: list[str]) -> None:
    width, height = [int(word) for word in arguments if word.isdecimal()] or (6000, 4000)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image")
        for name in [word for word in arguments if not word.isdecimal()] or CASES:
            _in_new_process(write, CASES[name], (width, height), path)
            sizes = _in_new_process(measure_threads if name == "threads" else measure, path)
            print(json.dumps({"case": name, **sizes}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
