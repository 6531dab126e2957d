"""A decoder's defaults, for the keys that a config leaves out."""

import pytest
from transformers import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config

from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.loading.config import Config


def read(**values):
    return DecoderConfig.read(Config(values, "config.json"))


@pytest.mark.parametrize("config_class", [LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config])
def test_the_defaults_match_transformers(config_class):
    expected = config_class()
    decoder = read(model_type=expected.model_type, sliding_window=None)
    assert decoder.vocab_size == expected.vocab_size
    assert decoder.hidden == expected.hidden_size
    assert decoder.layers == expected.num_hidden_layers
    assert decoder.mlp_width == expected.intermediate_size
    assert decoder.attention[0].kv_heads == expected.num_key_value_heads
    assert decoder.max_positions == expected.max_position_embeddings
    assert decoder.eps == expected.rms_norm_eps


def test_mistrals_default_window_does_not_limit_its_context():
    decoder = read(model_type="mistral")
    assert decoder.cache_layout.windows == (MistralConfig().sliding_window,)
    assert decoder.max_positions == MistralConfig().max_position_embeddings


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"sliding_window": 9, "max_window_layers": 1},
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    ],
)
def test_qwens_windows_match_transformers(values):
    expected = Qwen2Config(num_hidden_layers=2, **values)
    decoder = read(model_type="qwen2", num_hidden_layers=2, **values)
    assert [spec.window for spec in decoder.attention] == [
        expected.sliding_window if kind == "sliding_attention" else None
        for kind in expected.layer_types
    ]
