"""The cache of processed images, and JPEGs that are decoded at a reduced size."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from foveate.processors.media.cache import MediaCache
from foveate.processors.prompts import ask_about
from tests.support.checkpoints import qwen_vl
from tests.support.pictures import encoded, photograph, picture

IMAGE = picture(90, 50)


def spy_on(processor):
    family = processor.family
    family.make_items = mock.Mock(wraps=family.make_items)
    return family.make_items


def keys(processor, image, **fields):
    return [item.key for item in processor(replace(ask_about([image], "Why?"), **fields)).items]


def test_an_image_is_processed_once_for_each_content_and_tiling(make_processor, tiny, tmp_path):
    processor = make_processor(tiny)
    uncached = make_processor(tiny, mm_processor_cache_gb=0)
    made = spy_on(processor)
    made_uncached = spy_on(uncached)
    path = tmp_path / "image.bmp"
    path.write_bytes(encoded(IMAGE, "BMP"))
    array = np.array(IMAGE)

    def check(image, calls, **fields):
        made.reset_mock()
        made_uncached.reset_mock()
        assert keys(processor, image, **fields) == keys(uncached, image, **fields)
        assert (made.call_count, made_uncached.call_count) == (calls, 1)

    check(path, 1)
    check(path.read_bytes(), 0)
    check(path, 1, detail="low")
    check(path, 1, mm_processor_kwargs={"size": {"longest_edge": 90}})
    check(path, 1, cache_salt="another tenant")
    check(array, 1)
    check(IMAGE, 0)
    array[0, 0] += 100
    check(array, 1)
    path.write_bytes(encoded(picture(90, 50, 1), "BMP"))
    check(path, 1)


def test_a_file_that_changes_while_it_is_read_is_not_kept(make_processor, tiny, tmp_path):
    processor = make_processor(tiny)
    path = tmp_path / "image.png"
    path.write_bytes(encoded(IMAGE))
    hold = processor.pixel_budget.hold

    def change_first(size):
        path.write_bytes(encoded(picture(90, 50, 1)) + b"longer")
        return hold(size)

    with mock.patch.object(processor.pixel_budget, "hold", change_first):
        changed = keys(processor, path)
    assert keys(processor, encoded(IMAGE)) != changed


def test_the_least_recently_used_go_first():
    cache = MediaCache(350_000)
    for key in "abcadb":
        cache.get(key, lambda: np.zeros(100_000, np.uint8))
    cache.get("too large", lambda: np.zeros(350_001, np.uint8))
    assert [key for key in (*"abcd", "too large") if key in cache] == ["a", "b", "d"]
    assert 300_000 < cache.used <= cache.capacity


def test_threads_share_one_making_and_survive_its_failure():
    cache = MediaCache(2**20)
    together = threading.Barrier(4)
    make = mock.Mock(side_effect=[ValueError, np.zeros(1)])

    def get():
        together.wait()
        return cache.get("key", make)

    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(get) for _ in range(4)]
    assert sorted(future.exception() is None for future in futures) == [False, True, True, True]
    assert make.call_count == 2


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("is_qwen", [False, True])
def test_only_w8a8_decodes_a_jpeg_smaller(make_processor, tiny, tmp_path, orientation, is_qwen):
    folder = qwen_vl.save_tiny_checkpoint(tmp_path) if is_qwen else tiny
    exif = Image.Exif()
    exif[0x0112] = orientation
    jpeg = encoded(photograph("chelsea.png").crop((0, 0, 448, 300)), "JPEG", exif=exif)
    processed = {}
    sizes = {}
    for quantization in (None, "int8", "w8a8"):
        processor = make_processor(folder, quantization=quantization)
        made = spy_on(processor)
        processed[quantization] = processor(ask_about([jpeg], "Why?"))
        sizes[quantization] = made.call_args.args[0].size[:: 1 if orientation == 1 else -1]
    assert sizes == {None: (448, 300), "int8": (448, 300), "w8a8": (224, 150)}
    assert processed["w8a8"].token_ids == processed[None].token_ids
    for reduced, whole in zip(processed["w8a8"].items, processed[None].items, strict=True):
        assert np.abs(reduced.pixels.astype(int) - whole.pixels).mean() < 2
