"""The native families, and the choice among them for a checkpoint."""

from foveate.models.architectures import NATIVE_ARCHITECTURES, architecture_name, native_family
from foveate.models.checkpoint import Checkpoint
from foveate.models.deepseek_vl2 import DeepseekVl2Config
from foveate.models.errors import ModelError
from foveate.models.family import Model, ModelConfig
from foveate.models.h2ovl import H2oVlConfig
from foveate.models.idefics3 import Idefics3Config
from foveate.models.kernels.twins import Kernels
from foveate.models.llava_next import LlavaNextConfig
from foveate.models.parallel import Ranks
from foveate.models.phi3_vision import Phi3VisionConfig
from foveate.models.weights import TensorSource, Weights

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
    ranks: Ranks,
    quantization: str | None = None,
) -> Model:
    weights = Weights(source, kernels, ranks, quantization=quantization)
    model = config.build(weights)
    weights.check_all_claimed()
    return model
