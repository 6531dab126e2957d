"""vLLM's `fetch_image`."""

import os

from PIL import Image

from foveate.processors.media.images import open_image
from foveate.processors.media.sources import ImageLimits


def fetch_image(image_url: str | os.PathLike[str]) -> Image.Image:
    """Reads an http(s), data or file URL, or a path, as the upright RGB image that a model gets."""
    return open_image(image_url, ImageLimits()).decode()
