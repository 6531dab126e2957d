"""Loads a model that has no native family, through transformers or its remote code."""

from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch

from foveate.models.errors import ModelError, suggestion
from foveate.models.families.registry import architecture_name
from foveate.models.files import ModelFiles
from foveate.models.hf_backend.int8 import quantize_decoder
from foveate.models.kernels.reference import Kernels
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.code_references import MODEL_CLASSES
from foveate.models.loading.config import leaf_paths, merged
from foveate.models.loading.weights import missing_tensor


def needs_trust(checkpoint: Checkpoint, what: str) -> ModelError:
    return ModelError(
        f"The {what} of {architecture_name(checkpoint.config)} is Python code that comes with the "
        "checkpoint. Read it, and allow it with trust_remote_code=True (--trust-remote-code)."
    )


def read_config(files: ModelFiles, overrides: Mapping[str, Any] | None) -> Any:
    from transformers import AutoConfig

    _check_is_runnable(files)
    with remote_code.wrap_errors(str(files.folder / "config.json")):
        if name := files.classes.get("AutoConfig"):
            config = remote_code.load_class(name, files.folder).from_pretrained(files.folder)
        else:
            config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        if not overrides:
            return config
        values = config.to_dict()
        known = {".".join(map(str, path)) for path in leaf_paths(values)}
        for path in leaf_paths(overrides):
            if not any(".".join(path[:end]) in known for end in range(1, len(path) + 1)):
                key = ".".join(path)
                raise ModelError(
                    f"hf_overrides sets {key}, which this model does not have. "
                    f"{suggestion(key, known)}"
                )
        return type(config).from_dict(merged(values, overrides))


def decoder_value(config: Any, key: str) -> Any:
    """Reads a key of the decoder's config, which remote-code models nest under various names."""
    nested = (getattr(config, name, None) for name in ("llm_config", "language_config"))
    for section in (config.get_text_config(decoder=True), *nested, config):
        value = section.get(key) if isinstance(section, dict) else _attribute(section, key)
        if value is not None:
            return value
    return None


def _attribute(config: Any, key: str) -> Any:
    """The largest of the layers' values, where they differ, as Gemma 4's head sizes do."""
    try:
        return getattr(config, key, None)
    except RuntimeError:
        return max(getattr(layer, key) for layer in config.per_layer_config)


def _check_is_runnable(files: ModelFiles) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    checkpoint = Checkpoint(files.folder)
    built_in = checkpoint.config.get("model_type", "") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if built_in or files.classes.keys() & MODEL_CLASSES:
        return
    if any(ref.role in MODEL_CLASSES for ref in checkpoint.code_references(native=False)):
        raise needs_trust(checkpoint, "model")
    raise ModelError(
        f"{checkpoint.config.source} describes {architecture_name(checkpoint.config)}, which this "
        "transformers does not know as an image-text model, and names no code of its own: use a "
        "vision-language checkpoint, or a newer transformers."
    )


def model_class(files: ModelFiles, config: Any) -> Any:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    role = next((role for role in MODEL_CLASSES if role in files.classes), None)
    if role is None:
        with remote_code.wrap_errors(f"transformers' {config.model_type}"):
            return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    found = remote_code.load_class(files.classes[role], files.folder)
    found = add_generation_mixin_to_remote_model(found)
    if not hasattr(found, "generate"):
        raise ModelError(f"{files.classes[role]} has no `generate`, so it cannot write answers.")
    return found


def load(
    files: ModelFiles,
    overrides: Mapping[str, Any] | None,
    kernels: Kernels,
    ranks: int,
    quantization: str | None = None,
) -> Any:
    """With several ranks, call this on each, after creating the default process group."""
    config = read_config(files, overrides)
    loader = model_class(files, config)
    arguments = {"config": config, "dtype": kernels.dtype, "output_loading_info": True}
    with remote_code.wrap_errors(f"{loader.__name__} from {files.folder}"):
        if ranks == 1:
            model, report = loader.from_pretrained(files.folder, **arguments)
            if quantization:
                quantize_decoder(model, kernels)
            model.to(kernels.device)
        else:
            model, report = _load_shard(loader, files, arguments, kernels.device, ranks)
    if missing := sorted(report["missing_keys"]):  # transformers would initialize them randomly
        raise missing_tensor(missing[0])
    return model.eval()


def _load_shard(
    loader: Any, files: ModelFiles, arguments: Mapping[str, Any], device: torch.device, ranks: int
) -> Any:
    from transformers.distributed import DistributedConfig

    # transformers shards onto the kind of device that torch was built for, present or not.
    with mock.patch.object(torch._C, "_get_accelerator", lambda *_: torch.device(device.type)):
        try:
            return loader.from_pretrained(
                files.folder, distributed_config=DistributedConfig(tp_size=ranks), **arguments
            )
        except ValueError as error:
            if "has no `tp_plan`" not in str(error):
                raise
    raise ModelError(
        f"transformers has no tensor-parallel plan for {loader.__name__}: use "
        "tensor_parallel_size=1, and more replicas."
    )
