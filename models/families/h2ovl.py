"""H2O-VL Mississippi: InternVL's model, with a Llama or Mistral decoder."""

from typing import Self

from foveate.models.families.internvl import InternVlConfig
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.intern_vit import INTERN_VIT_300M, InternVitConfig
from foveate.models.loading.checkpoint import Checkpoint


class H2oVlConfig(InternVlConfig):
    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        encoder = InternVitConfig.read_original(config, INTERN_VIT_300M)
        return cls.of(encoder, DecoderConfig.read(config.section("llm_config")))
