"""Reads a checkpoint's config through its native family, and loads the model."""

import pkgutil

from foveate.models.errors import ModelError
from foveate.models.families.base import Model, ModelConfig
from foveate.models.families.registry import FAMILIES, architecture_name, native_family
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.parallel import TPGroup


def read_model_config(checkpoint: Checkpoint) -> ModelConfig:
    config = checkpoint.config
    family = native_family(config)
    if family is None:
        raise ModelError(
            f"{config.source} describes {architecture_name(config)}, and the native models are "
            f"{', '.join(known.architecture for known in FAMILIES)}: leave out model_impl='native'."
        )
    if config.optional("quantization_config", dict):
        fix = "use the unquantized checkpoint, with quantization='int8' to save memory"
        raise config.error("quantization_config", f"is set: {fix}")
    config.expect(configuration_files=[])  # other configs, for some releases of transformers
    config.ignore("transformers_weights")  # read when the weights are found
    config_class: type[ModelConfig] = pkgutil.resolve_name(
        f"{__package__}.{family.module}:{family.config_class}"
    )
    return config_class.read(checkpoint)


def load_model(
    config: ModelConfig,
    source: SafetensorsFiles,
    kernels: Kernels,
    tp_group: TPGroup,
    quantization: str | None = None,
) -> Model:
    weights = Weights(source, kernels, tp_group, quantization=quantization)
    model = config.build(weights)
    weights.check_all_used()
    return model
