"""A decoder's defaults, for the keys that a config leaves out."""

import pytest
from transformers import LlamaConfig, MistralConfig

from foveate.models.layers.decoder import DecoderConfig
from foveate.models.loading.config import Config


def read(**values):
    return DecoderConfig.read(Config(values, "config.json"))


@pytest.mark.parametrize("config_class", [LlamaConfig, MistralConfig])
def test_the_defaults_match_transformers(config_class):
    expected = config_class()
    decoder = read(model_type=expected.model_type, sliding_window=None)
    assert decoder.vocab_size == expected.vocab_size
    assert decoder.hidden == expected.hidden_size
    assert decoder.layers == expected.num_hidden_layers
    assert decoder.mlp_width == expected.intermediate_size
    assert decoder.attention.kv_heads == expected.num_key_value_heads
    assert decoder.max_positions == expected.max_position_embeddings
    assert decoder.eps == expected.rms_norm_eps


def test_the_default_sliding_window_limits_the_context():
    assert read(model_type="mistral").max_positions == MistralConfig().sliding_window
