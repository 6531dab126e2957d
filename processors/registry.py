"""Which processor belongs to which model family."""

from collections.abc import Callable
from typing import Any

from foveate.models.checkpoint import Checkpoint
from foveate.models.deepseek_vl2 import DeepseekVl2Config
from foveate.models.family import ModelConfig
from foveate.models.h2ovl import H2oVlConfig
from foveate.models.idefics3 import Idefics3Config
from foveate.models.llava_next import LlavaNextConfig
from foveate.models.phi3_vision import Phi3VisionConfig
from foveate.processors.deepseek_vl2 import DeepseekVl2Processor
from foveate.processors.family import FamilyProcessor
from foveate.processors.h2ovl import H2oVlProcessor
from foveate.processors.idefics3 import Idefics3Processor
from foveate.processors.llava_next import LlavaNextProcessor
from foveate.processors.phi3_vision import Phi3VisionProcessor

_PROCESSORS: dict[type[ModelConfig], Callable[[Checkpoint, Any], FamilyProcessor[Any]]] = {
    Idefics3Config: Idefics3Processor,
    Phi3VisionConfig: Phi3VisionProcessor,
    DeepseekVl2Config: DeepseekVl2Processor,
    H2oVlConfig: H2oVlProcessor,
    LlavaNextConfig: LlavaNextProcessor,
}


def read_family_processor(checkpoint: Checkpoint, config: ModelConfig) -> FamilyProcessor[Any]:
    """From the configs alone, which is enough to plan an image's tiles."""
    return _PROCESSORS[type(config)](checkpoint, config)


def load_family_processor(checkpoint: Checkpoint, config: ModelConfig) -> FamilyProcessor[Any]:
    family = read_family_processor(checkpoint, config)
    _ = family.image_token_id, family.chat_template  # so that a fault in their files shows now
    return family
