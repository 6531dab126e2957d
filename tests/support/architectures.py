"""A tiny checkpoint of any image-text architecture in transformers, and transformers' answers."""

import contextlib
import importlib
import inspect
import json
import re
import sys
from dataclasses import dataclass, replace
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES
from transformers.models.smolvlm import processing_smolvlm
from transformers.utils import is_torchvision_available

from foveate.models.families.registry import FAMILIES
from tests.support.checkpoints.architecture_recipes import RECIPES, Recipe
from tests.support.checkpoints.built import Built
from tests.support.checkpoints.idefics3 import Case, Reference
from tests.support.checkpoints.tiny_configs import VOCAB_SIZE, merged, tiny_config
from tests.support.parity import answers_of
from tests.support.pictures import picture

_ENDS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


class CannotBuild(Exception):
    """A package or a class that the architecture needs is missing."""


@dataclass
class Tiny(Reference):
    """The processor is put together by hand, and shares no loading code with Foveate."""

    processor: object
    model: object
    tag: str

    def prompt(self, case):
        return {
            "prompt": "user: " + f"{self.tag} " * len(case.images) + f"{case.question} assistant:",
            "multi_modal_data": {"image": case.images},
            "mm_processor_kwargs": case.options,
        }


def questions():
    wide, tall = picture(90, 60), picture(60, 120, 1)
    return [
        Case("What is this?", [wide]),
        Case("What is this?", [tall]),
        Case("Compare them.", [wide, tall]),
        Case("Say something."),
    ]


def build(name, folder, **changes):
    """`name` is a `model_type`, or a further recipe. `changes` are merged into the config."""
    recipe = RECIPES.get(name, Recipe())
    if recipe.cannot_build:
        raise CannotBuild(recipe.cannot_build)
    if recipe.needs_torchvision and not is_torchvision_available():
        raise CannotBuild("its processor needs torchvision")
    model_type = recipe.model_type or name
    processor = save_processor(name, folder)
    tokenizer = processor.tokenizer
    unused = iter(range(VOCAB_SIZE - 1, 0, -1))

    def token_id(key, default):
        stem = re.sub("_(id|index)$", "", key)
        stem = recipe.token_keys.get(stem, stem)
        if stem in tokenizer.get_vocab():
            return tokenizer.convert_tokens_to_ids(stem)
        for owner in (processor, tokenizer):
            if (token := vars(owner).get(stem) or getattr(owner, stem, None)) is not None:
                return tokenizer.convert_tokens_to_ids(str(token))
        return default if default is None else next(unused)

    config = tiny_config(model_type, token_id, recipe.start_from, merged(recipe.config, changes))
    for key, tokens in recipe.token_lists.items():
        setattr(config, key, tokenizer.convert_tokens_to_ids(tokens))
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    _draw(model_class(config)).to(torch.bfloat16).save_pretrained(folder)
    model = model_class.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return Tiny(processor, model, _tag_of(processor, recipe))


def _tag_of(processor, recipe):
    if recipe.tag is not None:
        return recipe.tag
    return str(getattr(processor, "image_placeholder_token", getattr(processor, "image_token", "")))


def _draw(model):
    """Each layer keeps its input's scale, so that every input changes the answer."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            inputs = weight.shape[-1] if weight.ndim == 3 else weight[0].numel()
            weight.data = noise * (0.3 if "embed_tokens" in name else inputs**-0.5)
        else:
            weight.data = 0.1 * noise + (not name.endswith("bias"))
    return model


def _class_named(name):
    if name == "PixtralProcessor" and not is_torchvision_available():
        # Its module imports a function that only counts tokens, from a module with torchvision.
        module = "transformers.models.pixtral.{}_pixtral"
        sys.modules[module.format("image_processing")] = mock.Mock()
        try:
            return importlib.import_module(module.format("processing")).PixtralProcessor
        finally:
            del sys.modules[module.format("image_processing")]
    found = getattr(transformers, name)
    if getattr(found, "is_dummy", False):
        raise CannotBuild("its processor needs torchvision")
    return found


def _make_processor(model_type, recipe):
    name = recipe.processor or PROCESSOR_MAPPING_NAMES.get(model_type)
    backends = IMAGE_PROCESSOR_MAPPING_NAMES.get(recipe.images_of or model_type) or {}
    # The native families follow the Pillow processors.
    is_native = any(family.model_type == model_type for family in FAMILIES)
    backend = "torchvision" if is_torchvision_available() and not is_native else "pil"
    images_name = backends.get(backend)
    images_name = images_name or backends.get("pil")
    if images_name is None and backends:
        raise CannotBuild("its image processor needs torchvision")
    if name is None or images_name is None:
        raise CannotBuild("transformers names no processor for its images")
    processor_class = _class_named(name)
    parts = dict.fromkeys(processor_class.get_attributes())
    if recipe.audio:
        parts["feature_extractor"] = getattr(transformers, recipe.audio)()
    elif others := parts.keys() - {"image_processor", "tokenizer", "video_processor"}:
        raise CannotBuild(f"its processor also needs a {min(others)}")
    images_class = _class_named(images_name)
    parts["image_processor"] = images_class(**_patches(model_type, images_class) | recipe.images)
    parts["tokenizer"] = _make_tokenizer(processor_class, recipe.tokens)
    if "video_processor" in parts and is_torchvision_available():
        videos_name = VIDEO_PROCESSOR_MAPPING_NAMES.get(recipe.images_of or model_type)
        videos_name = (
            videos_name.get("torchvision") if isinstance(videos_name, dict) else videos_name
        )
        parts["video_processor"] = videos_name and getattr(transformers, videos_name)()
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(processor_class, "check_argument_for_proper_class"))
        patches.enter_context(mock.patch.object(processing_smolvlm, "num2words", str))
        return processor_class(**parts, **recipe.settings)


def _patches(model_type, images_class):
    """Many models share Qwen2-VL's image processor, whose defaults are not theirs."""
    vision = getattr(transformers.AutoConfig.for_model(model_type), "vision_config", None)
    if not hasattr(images_class, "merge_size"):
        return {}
    sizes = {
        "patch_size": getattr(vision, "patch_size", None),
        "temporal_patch_size": getattr(vision, "temporal_patch_size", 1),
        "merge_size": getattr(vision, "spatial_merge_size", None),
    }
    return {name: size for name, size in sizes.items() if type(size) is int}


def _make_tokenizer(processor_class, named_tokens):
    """Single bytes, and the special tokens that the processor's source mentions."""
    source = inspect.getsource(inspect.getmodule(processor_class))
    names = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b(?!\()", source)) - _ENDS.keys()
    names -= {"add_bos_token", "add_eos_token"}
    names -= set(re.findall(r"hasattr\((?:self\.)?tokenizer, \"(\w+_token)\"\)", source))
    named = {name: f"<{name}>" for name in sorted(names)} | named_tokens
    literal = sorted(set(re.findall(r"<\|?[A-Za-z/][\w|/:-]+>|\[IMG\w*\]", source)))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*_ENDS.values(), *named.values(), *literal])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named, **_ENDS
    )


def save_processor(name, folder, **recipe_changes):
    recipe = replace(RECIPES.get(name, Recipe()), **recipe_changes)
    processor = _make_processor(recipe.model_type or name, recipe)
    settings = recipe.settings
    tag = _tag_of(processor, recipe)
    name = {"processor_class": type(processor).__name__}
    processor.tokenizer.save_pretrained(folder)
    images = json.loads(processor.image_processor.to_json_string())
    if audio := getattr(processor, "feature_extractor", None):
        settings = settings | {"feature_extractor": json.loads(audio.to_json_string())}
    (folder / "preprocessor_config.json").write_text(json.dumps(images | name))
    (folder / "processor_config.json").write_text(json.dumps(settings | name))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        f"{{{{ {tag!r} if part.type == 'image' else part.text }}}} "
        "{% endfor %}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    return processor


def built(name, folder, **changes):
    """The checkpoint, with transformers' answers to `questions`."""
    cases = questions()
    return Built(folder, cases, answers_of(build(name, folder, **changes), cases))
