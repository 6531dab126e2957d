"""Previews, against the pixels that Pillow wrote."""

import base64
import io

import pytest
from PIL import Image

from foveate.cluster.launch import make_builder_here
from foveate.processors.media.images import open_image
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.preview import preview_url
from foveate.processors.media.sources import ImageLimits
from foveate.processors.prompts import ask_about
from foveate.workers.config.options import EngineOptions
from tests.support.pictures import encoded


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))))


@pytest.mark.parametrize(
    ("size", "expected"), [((60, 40), (60, 40)), ((2048, 512), (1024, 256)), ((1, 5000), (1, 1024))]
)
def test_a_preview_keeps_the_shape_and_the_colour(size, expected):
    content = encoded(Image.new("RGB", size, (200, 30, 90)), "TIFF")
    url = preview_url(open_image(content, ImageLimits()), PixelBudget(2**30))
    preview = opened(url)
    assert preview.size == expected
    assert preview.getpixel((0, 0)) == pytest.approx((200, 30, 90), abs=3)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_each_backend_previews_a_prompts_images_in_order(tiny, backend):
    processor = make_builder_here(EngineOptions(model=str(tiny), model_impl=backend)).processor
    sizes = [(60, 40), (20, 30)]
    chat = ask_about([encoded(Image.new("RGB", size), "TIFF") for size in sizes], "Which?")
    assert [opened(url).size for url in processor.measure(chat, True).previews] == sizes
    assert processor.measure(chat).previews is None
