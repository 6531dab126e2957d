import functools
import shutil

import pytest

from foveate import LLM, ModelError
from foveate.models.hub import resolve_model
from tests.support.idefics3 import SMOLVLM, Reference, save_tiny_checkpoint
from tests.support.recipes import CARRIED, materialize


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def tiny_reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def tiny_llm(tiny):
    with LLM(tiny, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="session")
def smolvlm():
    try:
        return resolve_model(SMOLVLM)
    except ModelError as error:
        pytest.skip(f"needs the real weights: {error}")


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """A recipe's checkpoint folder, by its name or its path."""

    @functools.cache
    def make(recipe):
        return materialize(CARRIED / recipe, tmp_path_factory.mktemp("checkpoint"))

    return make
