import pytest

from foveate.models.files import ModelFiles
from foveate.workers.blueprint import NativeBlueprint
from foveate.workers.options import EngineOptions


@pytest.fixture(scope="session")
def make_processor():
    def make(folder, max_model_len=100_000, **options):
        blueprint = NativeBlueprint(EngineOptions.parse(options), ModelFiles(folder=folder))
        return blueprint.processor(max_model_len)

    return make


@pytest.fixture(scope="session")
def processor(make_processor, tiny):
    return make_processor(tiny)
