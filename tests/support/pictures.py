"""Test images: generated from a seed, or photographs that come with scikit-image."""

import io
from importlib.resources import files

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Coloured blocks under fine noise: a misplaced tile and a wrong filter both change it."""
    rng = np.random.RandomState(seed)
    blocks = rng.randint(0, 192, (7, 9, 3))
    rows = np.arange(height) * 7 // height
    columns = np.arange(width) * 9 // width
    pixels = blocks[rows][:, columns] + rng.randint(0, 64, (height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def photograph(name):
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def encoded(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()
