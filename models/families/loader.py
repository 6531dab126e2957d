"""The native families, and the choice among them for a checkpoint."""

from foveate.models.errors import ModelError
from foveate.models.families.base import Model, ModelConfig
from foveate.models.families.deepseek_vl2 import DeepseekVl2Config
from foveate.models.families.h2ovl import H2oVlConfig
from foveate.models.families.idefics3 import Idefics3Config
from foveate.models.families.llava_next import LlavaNextConfig
from foveate.models.families.phi3_vision import Phi3VisionConfig
from foveate.models.families.registry import (
    NATIVE_ARCHITECTURES,
    architecture_name,
    native_family,
)
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import TensorSource, Weights
from foveate.models.parallel import TPGroup

FAMILIES: dict[str, type[ModelConfig]] = {
    "idefics3": Idefics3Config,
    "phi3_v": Phi3VisionConfig,
    "deepseek_vl_v2": DeepseekVl2Config,
    "h2ovl_chat": H2oVlConfig,
    "llava_next": LlavaNextConfig,
}


def read_model_config(checkpoint: Checkpoint) -> ModelConfig:
    config = checkpoint.config
    family = native_family(config)
    if family is None:
        raise ModelError(
            f"{config.source} describes {architecture_name(config)}, and the native models are "
            f"{', '.join(NATIVE_ARCHITECTURES.values())}: leave out model_impl='native'."
        )
    if config.optional("quantization_config", dict):
        cure = "use the unquantized checkpoint, with quantization='int8' to save memory"
        raise config.error("quantization_config", f"is set: {cure}")
    return FAMILIES[family].read(checkpoint)


def load_model(
    config: ModelConfig,
    source: TensorSource,
    kernels: Kernels,
    tp_group: TPGroup,
    quantization: str | None = None,
) -> Model:
    weights = Weights(source, kernels, tp_group, quantization=quantization)
    model = config.build(weights)
    weights.check_all_claimed()
    return model
