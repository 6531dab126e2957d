"""The sizes of the published Qwen-VL models, and configs in the layouts that they were saved in."""

import json
from typing import NamedTuple

from tests.support.checkpoints.qwen_vl import model_class


class Sizes(NamedTuple):
    kind: str
    billions: float  # of parameters
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    tied: bool = False
    tower_mlp: int = 0
    expert_mlp: int = 0


PUBLISHED = {
    "Qwen2-VL-2B": Sizes("qwen2_vl", 2.21, 1536, 8960, 28, 12, 2, 151936, True),
    "Qwen2-VL-7B": Sizes("qwen2_vl", 8.29, 3584, 18944, 28, 28, 4, 152064),
    "Qwen2-VL-72B": Sizes("qwen2_vl", 73.4, 8192, 29568, 80, 64, 8, 152064),
    "Qwen2.5-VL-3B": Sizes("qwen2_5_vl", 3.75, 2048, 11008, 36, 16, 2, 151936, True, 3420),
    "Qwen2.5-VL-7B": Sizes("qwen2_5_vl", 8.29, 3584, 18944, 28, 28, 4, 152064, False, 3420),
    "Qwen2.5-VL-32B": Sizes("qwen2_5_vl", 33.5, 5120, 27648, 64, 40, 8, 152064, False, 3456),
    "Qwen2.5-VL-72B": Sizes("qwen2_5_vl", 73.4, 8192, 29568, 80, 64, 8, 152064, False, 3456),
    "Qwen3-VL-2B": Sizes("qwen3_vl", 2.13, 2048, 6144, 28, 16, 8, 151936, True, 4096),
    "Qwen3-VL-4B": Sizes("qwen3_vl", 4.44, 2560, 9728, 36, 32, 8, 151936, True, 4096),
    "Qwen3-VL-8B": Sizes("qwen3_vl", 8.77, 4096, 12288, 36, 32, 8, 151936, False, 4304),
    "Qwen3-VL-32B": Sizes("qwen3_vl", 33.4, 5120, 25600, 64, 64, 8, 151936, False, 4304),
    "Qwen3-VL-30B-A3B": Sizes(
        "qwen3_vl_moe", 31.1, 2048, 6144, 48, 32, 4, 151936, False, 4304, 768
    ),
    "Qwen3-VL-235B-A22B": Sizes(
        "qwen3_vl_moe", 236, 4096, 12288, 94, 64, 4, 151936, False, 4304, 1536
    ),
}


def save_published_configs(name, folder):
    """Writes config.json and preprocessor_config.json, and returns the model type."""
    sizes = PUBLISHED[name]
    text = {
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.mlp,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "vocab_size": sizes.vocab,
        "rms_norm_eps": 1e-6,
    }
    config, images = (_qwen3 if sizes.kind.startswith("qwen3") else _qwen2)(sizes, text)
    config |= {
        "architectures": [model_class(sizes.kind).__name__],
        "model_type": sizes.kind,
        "tie_word_embeddings": sizes.tied,
        "image_token_id": 151655,
        "video_token_id": 151656,
        "vision_start_token_id": 151652,
        "vision_end_token_id": 151653,
    }
    images |= {"merge_size": 2, "temporal_patch_size": 2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return sizes.kind


def _qwen2(sizes, text):
    tower = {"in_chans": 3, "spatial_patch_size": 14}
    if sizes.kind == "qwen2_vl":
        tower |= {"embed_dim": 1280, "mlp_ratio": 4, "hidden_size": sizes.hidden}
    else:
        tower |= {
            "hidden_size": 1280,
            "intermediate_size": sizes.tower_mlp,
            "out_hidden_size": sizes.hidden,
            "tokens_per_second": 2,
        }
    config = text | {
        "max_position_embeddings": 32768 if sizes.kind == "qwen2_vl" else 128000,
        "max_window_layers": 28,
        "sliding_window": 32768,
        "use_sliding_window": False,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_token_id": 151654,
        "vision_config": tower,
    }
    images = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14}
    return config, images | {"image_processor_type": "Qwen2VLImageProcessor"}


def _qwen3(sizes, text):
    is_small = sizes.tower_mlp == 4096
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text |= {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_theta": 5000000,
        "rope_scaling": rope,
    }
    if sizes.expert_mlp:
        text |= {
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": sizes.expert_mlp,
            "norm_topk_prob": True,
        }
    tower = {
        "depth": 24 if is_small else 27,
        "hidden_size": 1024 if is_small else 1152,
        "intermediate_size": sizes.tower_mlp,
        "deepstack_visual_indexes": [5, 11, 17] if is_small else [8, 16, 24],
        "out_hidden_size": sizes.hidden,
    }
    images = {
        "size": {"shortest_edge": 65536, "longest_edge": 16777216},
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    return {"text_config": text, "vision_config": tower}, images
