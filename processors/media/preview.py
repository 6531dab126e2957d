"""Small copies of decoded images, in a form that any browser shows."""

import base64
import io

from PIL import Image

from foveate.processors.media.images import OpenedImage
from foveate.processors.media.pixel_budget import PixelBudget


def preview_url(opened: OpenedImage, budget: PixelBudget, max_side: int = 1024) -> str:
    """A JPEG data URL of the pixels that the model gets. Raises if the image is damaged."""
    width, height = opened.size
    scale = min(1, max_side / max(width, height))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    with budget.hold(opened.decode_bytes):
        small = opened.decode().resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    small.info = {}  # the model sees no metadata, so a browser must not apply any
    content = io.BytesIO()
    small.save(content, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
