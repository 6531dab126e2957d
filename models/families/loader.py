"""Reads a checkpoint's config through its native family, and loads the model."""

import contextlib
import pkgutil
from dataclasses import replace

from foveate.models.errors import ModelError
from foveate.models.families.base import Model, ModelConfig
from foveate.models.families.registry import FAMILIES, architecture_name, native_family
from foveate.models.kernels.reference import Kernels
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.lora_slots import LoraSlots
from foveate.models.loading.quantization.base import QuantFormat
from foveate.models.loading.quantization.registry import find_quant_format
from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.lora import LoraConfig
from foveate.models.parallel import TPGroup


def read_model_config(checkpoint: Checkpoint) -> ModelConfig:
    config = checkpoint.config
    family = native_family(config)
    if family is None:
        raise ModelError(
            f"{config.source} describes {architecture_name(config)}, and the native models are "
            f"{', '.join(known.architecture for known in FAMILIES)}: leave out model_impl='native'."
        )
    config.expect(configuration_files=[])  # other configs, for some releases of transformers
    config.ignore("transformers_weights")  # read when the weights are found
    config_class: type[ModelConfig] = pkgutil.resolve_name(
        f"{__package__}.{family.module}:{family.config_class}"
    )
    find_quant_format(config)  # refused by name, whatever else the config lacks
    model = config_class.read(checkpoint)
    return replace(model, quant_format=read_quant_format(checkpoint, model.decoder))


def read_quant_format(checkpoint: Checkpoint, decoder: DecoderConfig) -> QuantFormat | None:
    """None unless the checkpoint is quantized. Refuses a method or variant that cannot run."""
    found = find_quant_format(checkpoint.config, has_experts=decoder.experts is not None)
    return found and replace(found, tensor_names=_tensor_names(checkpoint))


def _tensor_names(checkpoint: Checkpoint) -> frozenset[str]:
    """Empty if there is no index, and the weights are not downloaded yet."""
    with contextlib.suppress(ModelError):  # loading reports it
        entry = checkpoint.weights_entry()
        if entry.endswith(".json"):
            return frozenset(checkpoint.read(entry).require("weight_map", dict))
        return frozenset(SafetensorsFiles(checkpoint.weight_paths()).shapes)
    return frozenset()


def load_model(
    config: ModelConfig,
    source: SafetensorsFiles,
    kernels: Kernels,
    tp_group: TPGroup,
    quantization: str | None = None,
    lora: LoraConfig | None = None,
) -> Model:
    slots = LoraSlots(lora, kernels.device) if lora else None
    weights = Weights(source, kernels, tp_group, quantization=quantization, lora=slots)
    model = config.build(weights)
    weights.check_all_used()
    return model
