"""The native families, and the choice among them for a checkpoint."""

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

FAMILIES: tuple[type[ModelConfig], ...] = (
    Idefics3Config,
    Phi3VisionConfig,
    DeepseekVl2Config,
    H2oVlConfig,
    LlavaNextConfig,
)


def read_model_config(checkpoint: Checkpoint) -> ModelConfig:
    config = checkpoint.config
    architectures: list[str] = config.get("architectures", [])
    model_type = config.get("model_type", "")
    for family in FAMILIES:
        named = any(name in family.architectures for name in architectures)
        if named or (not architectures and model_type == family.model_type):
            if config.optional("quantization_config", dict):
                raise config.error("quantization_config", "is set: use the unquantized checkpoint")
            return family.read(checkpoint)
    found = ", ".join(architectures) or model_type or "not named"
    known = ", ".join(family.architectures[0] for family in FAMILIES)
    raise ModelError(f"The architecture in {config.source} is {found}; Foveate runs {known}.")


def load_model(config: ModelConfig, source: TensorSource, kernels: Kernels, ranks: Ranks) -> Model:
    weights = Weights(source, kernels, ranks)
    model = config.build(weights)
    weights.check_all_claimed()
    return model
