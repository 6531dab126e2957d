import pytest

from foveate.workers.options import EngineOptions
from foveate.workers.startup import Blueprint


@pytest.fixture(scope="session")
def make_processor():
    def make(folder, max_model_len=100_000, **options):
        return Blueprint(EngineOptions.parse(options), folder).processor(max_model_len)

    return make


@pytest.fixture(scope="session")
def processor(make_processor, tiny):
    return make_processor(tiny)
