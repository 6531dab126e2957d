"""A config class for a built-in family, which records each process that loads it."""

import os
from pathlib import Path

from transformers import PretrainedConfig

from . import toy_sizes


class WitnessConfig(PretrainedConfig):
    model_type = "witness"

    def __init__(self, witness=None, own_scale_factor=None, **kwargs):
        super().__init__(**kwargs)
        self.scale_factor = own_scale_factor
        self.side = toy_sizes.IMAGE_SIDE
        if witness:
            Path(witness, str(os.getpid())).write_text(os.environ.get("HF_HOME", ""))
