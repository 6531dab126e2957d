"""SmolVLM2's token ids and pixels, against transformers' Pillow processor for it."""

import random

import pytest

from foveate import ModelError
from foveate.models.files import FileRequest, resolve_files
from tests.support.checkpoints import smolvlm2
from tests.support.checkpoints.idefics3 import Case
from tests.support.parity import check_tiles
from tests.support.pictures import picture


@pytest.mark.slow
def test_the_real_settings_on_random_sizes(make_processor):
    try:
        folder = resolve_files(FileRequest(model=smolvlm2.SMOLVLM2)).folder
    except ModelError as error:
        pytest.skip(f"needs the real files: {error}")
    processor = make_processor(folder)
    reference = smolvlm2.reference(folder)
    rng = random.Random(0)
    for seed in range(200):
        image = picture(int(2 ** rng.uniform(2.5, 11)), int(2 ** rng.uniform(2.5, 11)), seed)
        check_tiles(processor, reference, Case("What is this?", [image]))
