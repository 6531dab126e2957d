"""Explains why a folder or repository holds no weights that can be loaded."""

from collections.abc import Collection

from foveate.models.errors import ModelError
from foveate.models.loading.adapter import ADAPTER_CONFIG
from foveate.models.loading.config import matches

_RESAVE = "load it in transformers, and write it to a new folder with `save_pretrained`"
# By file name, what such files are and the fix. The first match is reported.
_OTHER_FORMATS = {
    "adapter_model.*": f"an adapter without its {ADAPTER_CONFIG}: copy that too",
    "model-*-of-*.safetensors": "shards without their model.safetensors.index.json: copy that too",
    "pytorch_model*.bin": f"pickled weights: {_RESAVE}",
    "*.gguf": "weights for llama.cpp: use the checkpoint that they were converted from",
    "*.safetensors": "under a name that transformers does not load: if that is the whole model in "
    "transformers' layout, rename it to model.safetensors",
    **dict.fromkeys(
        ("*.ckpt", "*.h5", "*.msgpack", "*.npz", "*.onnx", "*.pt", "*.pth"),
        "weights in another format: use a safetensors checkpoint of this model",
    ),
}


def other_format_error(model: str, missing: str, names: Collection[str]) -> ModelError | None:
    """The error for a model that lacks the file `missing`, if it has weights of another kind."""
    for pattern, advice in _OTHER_FORMATS.items():
        if found := sorted(name for name in names if matches(name, [pattern])):
            return ModelError(f"{model} has no {missing}. It has {found[0]}, {advice}.")
    return None
