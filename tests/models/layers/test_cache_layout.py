"""How layers are sorted into KV cache groups."""

import pytest

from foveate.models.layers.attention import GroupedAttentionConfig
from foveate.models.layers.cache_layout import CacheLayout


def layout_of(windows):
    sizes = {"heads": 2, "kv_heads": 1, "head_size": 8, "qkv_bias": False, "out_bias": False}
    return CacheLayout.of([GroupedAttentionConfig(window=window, **sizes) for window in windows])


def gemma_pattern(layers):
    return [1024 if (layer + 1) % 6 else None for layer in range(layers)]


@pytest.mark.parametrize(
    ("windows", "groups", "buffers"),
    [
        ([None] * 4, (None,), 4),
        ([9] * 4, (9,), 4),
        ([9, None], (None, 9), 1),
        (gemma_pattern(34), (None, *[1024] * 6), 5),
        (gemma_pattern(48), (None, *[1024] * 5), 8),
        (gemma_pattern(62), (None, *[1024] * 5), 11),
        ([None] * 27 + [9], (None,), 28),  # padding would cost more than the window saves
    ],
)
def test_the_groups(windows, groups, buffers):
    layout = layout_of(windows)
    assert (layout.windows, len(layout.buffer_layers)) == (groups, buffers)
    assert len(set(layout.places.values())) == len(windows)
    for layer, window in enumerate(windows):
        assert layout.windows[layout.places[layer].group] in (None, window)
    assert layout.state_slots(10**6) == 0
