"""Decoding stays within the memory that it declares, and the plan counts that memory."""

import json
import struct
import subprocess
import sys

import pytest
from PIL import Image

from foveate import LLM, RequestError
from foveate.processors.media.images import open_image
from foveate.processors.media.pixel_budget import total_bytes
from foveate.processors.media.sources import ImageLimits
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.hardware import Hardware
from foveate.workers.plan_report import PlanReport
from tests.processors.media.test_images import png_chunk
from tests.support.answers import greedy
from tests.support.pictures import encoded


def plan_of(model, device, /, **options):
    return PlanReport(EngineOptions.parse({"model": model, **options}), device).plan


def rgba_header(width, height):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident memory")
@pytest.mark.parametrize(
    "arguments",
    [
        "4000 3000 png-turned threads jpeg-progressive-CMYK webp-lossless",
        pytest.param("6000 4000", marks=pytest.mark.slow),
        pytest.param("15900 15900 png-RGBA", marks=pytest.mark.slow),
    ],
)
def test_the_measured_peak_is_within_the_declared_cost(arguments):
    command = [sys.executable, "-m", "benchmarks.image_memory", *arguments.split()]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert output
    for row in map(json.loads, output.splitlines()):
        assert row["counted_bytes"] / 2 < row["measured_bytes"] <= row["counted_bytes"], row
        assert row["measured_bytes"] <= 2 * GIB


def test_the_default_admits_the_largest_png_and_refuses_what_would_take_more():
    assert open_image(rgba_header(16000, 16000), ImageLimits()).decode_bytes <= 2 * GIB
    webp = bytearray(encoded(Image.new("RGB", (8, 8)), "WEBP", lossless=True))
    webp[21:25] = (15899 | 15899 << 14).to_bytes(4, "little")  # the sides, less one
    for content in (rgba_header(1, 200_000_000), webp):
        with pytest.raises(RequestError, match="raise image_memory_bytes") as caught:
            open_image(content, ImageLimits())
        assert caught.value.code == "image too large"


def test_a_higher_pixel_limit_raises_the_default():
    limits = EngineOptions(model="any", max_image_pixels=10**9).image_limits
    assert open_image(rgba_header(31000, 31000), limits).size == (31000, 31000)


def test_the_plan_counts_the_images(tiny):
    roomy = plan_of(tiny, Hardware.container(16 * GIB))
    assert roomy.image_limit_bytes == 2 * GIB
    assert roomy.parts["images"] == total_bytes(2 * GIB)
    small = plan_of(tiny, Hardware.container(3 * GIB))
    assert total_bytes(small.image_limit_bytes) <= small.image_bytes < roomy.image_bytes
    assert small.fits
    assert small.total_bytes <= small.budget_bytes
    assert not plan_of(tiny, Hardware.container(3 * GIB), image_memory_bytes=2 * GIB).fits
    on_gpu = plan_of(tiny, Hardware.gpu(8 * GIB))
    assert (on_gpu.image_bytes, on_gpu.image_limit_bytes) == (0, 2 * GIB)


def test_the_transformers_backend_counts_all_of_a_prompts_images(tiny):
    def ask(count):
        content = [{"type": "image", "image": Image.new("RGB", (1000, 1000))}] * count
        return llm.chat([{"role": "user", "content": content}], greedy(1))

    with LLM(tiny, device="cpu", model_impl="transformers", image_memory_bytes=30_000_000) as llm:
        assert ask(1)[0].error is None
        with pytest.raises(RequestError, match="Send fewer or smaller images"):
            ask(3)


def test_the_engine_refuses_an_image_that_its_plan_has_no_room_for(tiny, monkeypatch):
    monkeypatch.setattr("foveate.workers.memory.hardware.available_memory", lambda: 2 * GIB)
    content = [{"type": "image", "image": rgba_header(15900, 15900)}]
    with LLM(tiny, device="cpu") as llm, pytest.raises(RequestError, match="image_memory_bytes"):
        llm.chat([{"role": "user", "content": content}], greedy(1))
