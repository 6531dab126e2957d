"""Phi-3.5-vision at its real size, with random weights."""

import pytest

from benchmarks import real_size
from tests.support.recipes import SHARED, needs_shared, read


@needs_shared
def test_the_shapes_are_the_published_ones():
    shapes = {name: shape for shard in real_size.shards() for name, shape in shard.items()}
    assert shapes == read(SHARED / "phi35_vision/published/tensors.json")["tensors"]


@pytest.mark.slow
def test_it_answers_in_under_12_gb():
    figures = real_size.measure()
    assert figures.new_tokens == real_size.NEW_TOKENS
    assert 8e9 < figures.peak_bytes < 12e9
