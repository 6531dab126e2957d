"""A tiny InternVL checkpoint in the publisher's layout, converted from one in transformers' layout.

The source stays in the subfolder `hf`, and gives the expected answers.
"""

import json
import re
import shutil
from dataclasses import replace

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import internvl
from tests.support.checkpoints.tiny_checkpoints import PillowReference, chatml_template

_RENAMED = {
    r"^model\.": "",
    r"^language_model\.(?!model\.|lm_head)": "language_model.model.",
    r"^lm_head": "language_model.lm_head",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
    "vision_tower": "vision_model",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"\.attention\.": ".attn.",
    "projection_layer": "proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
}
_HF_OPTIONS = {
    "dynamic_image_size": "crop_to_patches",
    "min_dynamic_patch": "min_patches",
    "max_dynamic_patch": "max_patches",
}


def original_tensors(tensors):
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        renamed[name] = tensor
    for name in [name for name in renamed if ".attn.q_proj." in name]:
        parts = [renamed.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        renamed[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return renamed


def original_config(config, tile, max_tiles):
    """From transformers' config object."""
    vision = config.vision_config
    same = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "llm_config": config.text_config.to_diff_dict()
        | {"tie_word_embeddings": config.tie_word_embeddings},
        "vision_config": {
            **{key: getattr(vision, key) for key in (*same, "norm_type", "layer_norm_eps")},
            "model_type": "intern_vit_6b",
            "image_size": vision.image_size[0],
            "patch_size": vision.patch_size[0],
            "qkv_bias": vision.attention_bias,
            "qk_normalization": vision.use_qk_norm,
        },
        "downsample_ratio": config.downsample_ratio,
        "select_layer": config.vision_feature_layer,
        "force_image_size": tile,
        "dynamic_image_size": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": max_tiles,
        "use_thumbnail": True,
        "ps_version": "v2",
        "template": "internvl2_5",
    }


def save_tiny_checkpoint(folder, *, tile=32, **variant):
    """Takes the arguments of `internvl.save_tiny_checkpoint`."""
    source = folder / "hf"
    internvl.save_tiny_checkpoint(source, tile=tile, images=internvl.IMAGENET, **variant)
    config = original_config(transformers.AutoConfig.from_pretrained(source), tile, 6)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = original_tensors(load_file(source / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    (folder / "chat_template.jinja").write_text(chatml_template("<image>\n"))
    return folder


class _Reference(PillowReference):
    """Takes cases, and gives prompts, with the original layout's image tag and options."""

    def prompt(self, case):
        prompt = super().prompt(case)
        return prompt | {"prompt": prompt["prompt"].replace("<IMG_CONTEXT>", "<image>")}

    def inputs(self, case):
        case = replace(case, options={_HF_OPTIONS[k]: v for k, v in case.options.items()})
        text = super().prompt(case)["prompt"]
        images = case.images or None
        return self.processor(text=text, images=images, return_tensors="pt", **case.options)


def reference(folder):
    images_class = internvl.GotOcr2ImageProcessorPil
    return _Reference(folder / "hf", transformers.InternVLProcessor, images_class)
