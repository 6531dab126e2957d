from dataclasses import replace

import pytest

from foveate.models.files import ModelFiles
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import NativeEngineBuilder


@pytest.fixture(scope="session")
def make_processor():
    def make(folder, max_model_len=100_000, **options):
        builder = NativeEngineBuilder(EngineOptions.parse(options), ModelFiles(folder=folder))
        processor = builder.processor
        processor.settings = replace(processor.settings, max_model_len=max_model_len)
        return processor

    return make


@pytest.fixture(scope="session")
def processor(make_processor, tiny):
    return make_processor(tiny)
