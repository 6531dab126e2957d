"""What a tiny checkpoint needs where transformers' defaults do not fit together."""

from dataclasses import dataclass, field, replace

from tests.support.checkpoints.tiny_configs import TEXT_WIDTH


@dataclass(frozen=True, kw_only=True)
class Recipe:
    cannot_build: str = ""  # the reason
    needs_torchvision: bool = False  # the processor's constructor reads its video part
    model_type: str | None = None  # if it is not the recipe's name
    start_from: dict = field(default_factory=dict)  # arguments of the full-size config
    config: dict = field(default_factory=dict)  # merged into the tiny config
    processor: str | None = None
    settings: dict = field(default_factory=dict)  # of the processor
    images_of: str | None = None  # the model type whose image processor it takes
    images: dict = field(default_factory=dict)  # the image processor's settings
    audio: str | None = None  # the class of a feature extractor that the processor requires
    tokens: dict = field(default_factory=dict)  # the tokenizer's named special tokens
    token_keys: dict = field(default_factory=dict)  # a config's token, or the processor's name
    token_lists: dict = field(default_factory=dict)  # the tokens of a config's list of ids
    tag: str | None = None  # if it is not the processor's image token


def _square(side):
    return {"height": side, "width": side}


def _text(**values):
    return {"text_config": values}


def _vision(**values):
    return {"vision_config": values}


_CLIP = Recipe(
    config=_vision(image_size=56),
    settings={
        "patch_size": 14,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    },
    images={"size": {"shortest_edge": 56}, "crop_size": _square(56)},
)
_CANVASES = {"image_grid_pinpoints": [[56, 56], [56, 112], [112, 56]]}
_ANYRES = replace(_CLIP, config=_CLIP.config | _CANVASES, images=_CLIP.images | _CANVASES)
_GLM_OCR = Recipe(processor="Glm46VProcessor", images_of="glm46v")
_GLM_4V = replace(_GLM_OCR, config=_text(rope_parameters={"partial_rotary_factor": 0.5}))
_QWEN3_VL = Recipe(processor="Qwen3VLProcessor", images_of="qwen3_vl")
_MISTRAL3 = Recipe(settings={"patch_size": 14, "spatial_merge_size": 2})
_TILES_448 = Recipe(images={"size": _square(448), "max_patches": 2})
_IDEFICS3 = Recipe(
    config=_vision(image_size=128),
    settings={"image_seq_len": 4},
    images={"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
)
_GEMMA3 = Recipe(
    config={"mm_tokens_per_image": 49},
    settings={"image_seq_length": 49},
    tokens={
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    token_keys={"image_token": "<image_soft_token>"},
)
_NO_VOCABULARY = Recipe(cannot_build="it needs a vocabulary of image codes")
_NO_IMAGES = Recipe(cannot_build="it takes no still images")
_MINICPM_V = Recipe(needs_torchvision=True, config=_vision(patch_size=14) | {"insert_layer_id": 0})
_NEEDS_TIMM = Recipe(cannot_build="its tower needs timm")

RECIPES = {
    "aria": Recipe(config=_vision(image_size=980, patch_size=14)),
    "aya_vision": Recipe(
        config=_vision(image_size=364),
        images={"size": _square(364), "max_patches": 2},
        token_keys={"image_token": "img_patch_token"},
    ),
    "blip-2": Recipe(images={"size": _square(224)}, settings={"num_query_tokens": 32}, tag=""),
    "blip": Recipe(tag=""),
    "chameleon": _NO_VOCABULARY,
    "cohere_compass": Recipe(cannot_build="its default config has no rope parameters"),
    "cosmos3_omni": _QWEN3_VL,
    "deepseek_ocr2": Recipe(
        config=_text(num_experts_per_tok=2, mlp_layer_types=["dense", "sparse"])
        | _vision(sam_config={"downsample_channels": [32, 64], "global_attn_indexes": []}),
    ),
    "deepseek_vl": Recipe(config=_vision(image_size=384)),
    "deepseek_vl_hybrid": Recipe(
        config=_vision(image_size=384) | {"high_res_vision_config": {"image_size": 256}},
        images={"high_res_size": _square(256)},
    ),
    "emu3": _NO_VOCABULARY,
    "evolla": _NO_IMAGES,
    "fast_vlm": _NEEDS_TIMM,
    "florence2": Recipe(
        images={"size": _square(224), "image_seq_length": 50},
        tag="",
    ),
    "gemma3": _GEMMA3,
    "gemma3n": _NEEDS_TIMM,
    "gemma4": Recipe(
        start_from={"vision_config": {}},
        audio="Gemma4AudioFeatureExtractor",
        tokens={name: f"<{name}>" for name in ("audio_token", "boa_token", "eoa_token")},
    ),
    "glm46v": _GLM_4V,
    "glm4v": _GLM_4V,
    "glm4v_moe": replace(_GLM_OCR, start_from=_text(head_dim=128)),
    "glm_ocr": _GLM_OCR,
    "glmga": replace(_GLM_4V, images_of=None),
    "got_ocr2": Recipe(config=_vision(global_attn_indexes=[]), images={"size": _square(1024)}),
    "hunyuan_vl": Recipe(
        start_from=_text(head_dim=32, rope_parameters={"mrope_section": [4, 4, 4, 4]}),
        tag="<image_start_token><image_token><image_end_token>",
    ),
    "idefics3": _IDEFICS3,
    "instructblipvideo": _NO_IMAGES,
    "internvl": replace(
        _TILES_448,
        tokens={
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "context_image_token": "<IMG_CONTEXT>",
        },
    ),
    "kosmos-2": Recipe(processor="Kosmos2Processor", tag=""),
    "kosmos-2.5": Recipe(
        processor="Kosmos2_5Processor",
        tag="",
        config={"latent_query_num": 8},
        settings={"num_image_tokens": 8},
    ),
    "lighton_ocr": Recipe(images={"patch_size": 28, "size": {"longest_edge": 1540}}),
    "llava": _CLIP,
    "llava_next": _ANYRES,
    "llava_next_video": _ANYRES,
    "llava_onevision": Recipe(
        config=_ANYRES.config,
        settings={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        images={"size": _square(56), **_CANVASES},
    ),
    "ministral3": replace(
        _MISTRAL3, model_type="mistral3", start_from=_text(model_type="ministral3")
    ),
    "mistral3": _MISTRAL3,
    "minicpm_ocr": _MINICPM_V,
    "minicpmv4_6": _MINICPM_V,
    "minicpmv4_7": _MINICPM_V,
    "mistral4": _NO_IMAGES,
    "mistral_large4": _MISTRAL3,
    "mllama": Recipe(
        config=_vision(image_size=224, intermediate_layers_indices=[0], vision_output_dim=128)
    ),
    "ovis2": Recipe(
        images={"size": _square(224)},
        token_keys={"image_token": "<IMG_ATOM>"},
        token_lists={
            "visual_indicator_token_ids": [
                f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")
            ]
        },
    ),
    "paligemma": Recipe(
        config=_text(vocab_size=2048) | {"vocab_size": 2048},
        images={"size": _square(224), "image_seq_length": 256},
    ),
    "perception_lm": _NEEDS_TIMM,
    "pix2struct": Recipe(cannot_build="its processor gives no prompt tokens"),
    "pixtral": Recipe(
        model_type="llava",
        start_from=_vision(model_type="pixtral") | _text(model_type="mistral"),
        config={"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        processor="PixtralProcessor",
        images_of="mistral3",
    ),
    "pp_chart2table": Recipe(
        config=_vision(global_attn_indexes=[]),
        tokens={"image_token": "<imgpad>"},
        tag="<imgpad>" * 256,
    ),
    "qianfan_ocr": _TILES_448,
    "qwen2_vl": Recipe(config=_vision(hidden_size=TEXT_WIDTH)),
    "qwen3_vl_moe": _QWEN3_VL,
    "shieldgemma2": Recipe(cannot_build="it classifies images, and writes no text"),
    "smolvlm": _IDEFICS3,
    "udop": Recipe(cannot_build="its processor needs Tesseract"),
    "vipllava": replace(_CLIP, config=_CLIP.config | {"vision_feature_layers": [-2, 0]}),
}
