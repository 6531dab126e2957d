"""The vectorised resize against Pillow's, pixel for pixel."""

import random
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from foveate.models.kernels.cpu import ops as cpu
from foveate.processors.media import resize as resizing
from foveate.processors.media.resize import resize
from tests.support.checkpoints.recipes import CARRIED

FILTERS = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]


def noise(width, height):
    """Random pixels, with many at 0 and 255 so that the filters overshoot."""
    values = np.random.default_rng(width * height).integers(-200, 456, (height, width, 3))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("method", FILTERS)
@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
def test_random_sizes(instruction_set, method, monkeypatch):
    passes = []
    rng = random.Random(method)
    kernel = partial(cpu.resample, instruction_set=cpu.instruction_sets().index(instruction_set))
    monkeypatch.setattr(cpu, "resample", lambda *given: passes.append(kernel(*given)))
    for _ in range(150):
        sides = [
            rng.choice([1, 2, 33, 64, rng.randint(1, 40), rng.randint(1, 500)]) for _ in "1234"
        ]
        image = noise(*sides[:2])
        size = tuple(sides[2:])
        expected = np.asarray(image.resize(size, method))
        for source in (image, np.asarray(image), np.asfortranarray(image)):
            assert np.array_equal(resize(source, size, method), expected), sides
    assert len(passes) > 200


@pytest.mark.parametrize(
    ("before", "after", "method"),
    [
        ((4000, 3000), (2048, 1536), Image.Resampling.LANCZOS),
        ((512, 512), (2048, 2048), Image.Resampling.LANCZOS),
        ((1500, 2000), (384, 512), Image.Resampling.BICUBIC),
        ((40_000, 2), (336, 1), Image.Resampling.BILINEAR),
        ((3, 900), (40, 899), Image.Resampling.BICUBIC),
        ((300, 200), (100, 90), Image.Resampling.NEAREST),
    ],
)
def test_large_and_odd_sizes_ignore_pillows_pixel_limit(before, after, method, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    image = noise(*before)
    assert np.array_equal(resize(image, after, method), image.resize(after, method))


def test_without_the_extension(monkeypatch):
    monkeypatch.setattr(resizing, "cpu", None)
    image = noise(90, 70)
    expected = image.resize((64, 64), FILTERS[1])
    assert np.array_equal(resize(np.asarray(image), (64, 64), FILTERS[1]), expected)


def test_deepseeks_padding_is_pillows(make_processor):
    family = make_processor(CARRIED / "deepseek_vl2_tiny/checkpoint").family
    rng = random.Random(0)
    for _ in range(40):
        image = noise(rng.randint(9, 300), rng.randint(9, 300))
        canvas = (384, rng.choice([384, 768]))
        expected = ImageOps.pad(image, canvas, Image.Resampling.BICUBIC, (127,) * 3)
        assert np.array_equal(family._fit(image, canvas), expected)


def test_wrong_shapes_and_windows_are_refused():
    pixels = np.zeros((4, 40, 3), np.uint8)
    weights = np.zeros((2, 3), np.int32)
    for first, rows, message in ((2, 2, "outside"), (-1, 2, "outside"), (0, 3, "shape")):
        out = np.empty((rows, 40, 3), np.uint8)
        with pytest.raises(ValueError, match=message):
            cpu.resample(pixels, np.array([0, first], np.int32), weights, out, False)
