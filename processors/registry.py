"""Which processor belongs to which model family."""

from collections.abc import Callable
from typing import Any

from foveate.models.checkpoint import Checkpoint
from foveate.models.family import ModelConfig
from foveate.models.idefics3 import Idefics3Config
from foveate.processors.family import FamilyProcessor
from foveate.processors.idefics3 import Idefics3Processor

_PROCESSORS: dict[type[ModelConfig], Callable[[Checkpoint, Any], FamilyProcessor[Any]]] = {
    Idefics3Config: Idefics3Processor,
}


def load_family_processor(checkpoint: Checkpoint, config: ModelConfig) -> FamilyProcessor[Any]:
    return _PROCESSORS[type(config)](checkpoint, config)
