"""Maps each model family to its processor."""

from collections.abc import Callable
from typing import Any

from foveate.models.families.base import ModelConfig
from foveate.models.families.deepseek_vl2 import DeepseekVl2Config
from foveate.models.families.h2ovl import H2oVlConfig
from foveate.models.families.idefics3 import Idefics3Config
from foveate.models.families.llava_next import LlavaNextConfig
from foveate.models.families.phi3_vision import Phi3VisionConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.families.base import FamilyProcessor
from foveate.processors.families.deepseek_vl2 import DeepseekVl2Processor
from foveate.processors.families.h2ovl import H2oVlProcessor
from foveate.processors.families.idefics3 import Idefics3Processor
from foveate.processors.families.llava_next import LlavaNextProcessor
from foveate.processors.families.phi3_vision import Phi3VisionProcessor

_PROCESSORS: dict[type[ModelConfig], Callable[[Checkpoint, Any], FamilyProcessor[Any]]] = {
    Idefics3Config: Idefics3Processor,
    Phi3VisionConfig: Phi3VisionProcessor,
    DeepseekVl2Config: DeepseekVl2Processor,
    H2oVlConfig: H2oVlProcessor,
    LlavaNextConfig: LlavaNextProcessor,
}


def read_family_processor(checkpoint: Checkpoint, config: ModelConfig) -> FamilyProcessor[Any]:
    """Reads only the configs, which is enough to plan an image's tiles."""
    return _PROCESSORS[type(config)](checkpoint, config)


def load_family_processor(checkpoint: Checkpoint, config: ModelConfig) -> FamilyProcessor[Any]:
    family = read_family_processor(checkpoint, config)
    _ = family.image_token_id, family.chat_template  # load now, so that bad files fail at startup
    return family
