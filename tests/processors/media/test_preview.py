"""Previews, against the pixels that Pillow wrote."""

import base64
import io

import pytest
from PIL import Image

from foveate.processors.media.images import open_image
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.preview import preview_url
from foveate.processors.media.sources import ImageLimits
from tests.support.pictures import encoded


@pytest.mark.parametrize(
    ("size", "expected"), [((60, 40), (60, 40)), ((2048, 512), (1024, 256)), ((1, 5000), (1, 1024))]
)
def test_a_preview_keeps_the_shape_and_the_colour(size, expected):
    content = encoded(Image.new("RGB", size, (200, 30, 90)), "TIFF")
    url = preview_url(open_image(content, ImageLimits()), PixelBudget(2**30))
    preview = Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))))
    assert preview.size == expected
    assert preview.getpixel((0, 0)) == pytest.approx((200, 30, 90), abs=3)
