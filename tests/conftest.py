import functools
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from foveate import LLM, ModelError
from foveate.models.files import FileRequest, resolve_files
from foveate.models.loading.remote_code import use_modules_cache
from tests.support.checkpoints.built import build
from tests.support.checkpoints.idefics3 import SMOLVLM, Reference, few_cases, save_tiny_checkpoint
from tests.support.checkpoints.lora import two_adapters
from tests.support.checkpoints.recipes import CARRIED, materialize
from tests.support.remote import save_toy, toy_answers


@pytest.fixture(scope="session", autouse=True)
def private_modules_cache():
    """Keeps the tests' remote code out of the user's cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_MODULES_CACHE"] = folder
        use_modules_cache(Path(folder))
        yield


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
def tiny_cases(tiny_reference):
    return [tiny_reference.answer(case) for case in few_cases()]


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """Two LoRA adapters for `tiny` by name, with PEFT's answers."""
    return two_adapters(lambda: Reference(tiny), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def toy(tiny, tmp_path_factory):
    return save_toy(tiny, tmp_path_factory.mktemp("toy") / "toy-vlm.v1")


@pytest.fixture(scope="session")
def toy_cases(toy):
    """Computed in a subprocess, since transformers permanently registers the classes it loads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(toy_answers, toy).result()


@pytest.fixture(scope="session")
def smolvlm():
    try:
        return resolve_files(FileRequest(model=SMOLVLM)).folder
    except ModelError as error:
        pytest.skip(f"needs the real weights: {error}")


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """Builds a recipe's checkpoint once and returns its folder. Takes a name or a path."""

    @functools.cache
    def make(recipe):
        return materialize(CARRIED / recipe, tmp_path_factory.mktemp("checkpoint"))

    return make


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Builds a family's tiny checkpoint and transformers' answers once. Takes a name."""
    return functools.cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def _one_cpu_node(tmp_path_factory):
    from tests.support.clusters import Nodes  # the GPU suites run without Ray

    with Nodes(tmp_path_factory.mktemp("cluster")) as nodes:
        nodes.add(num_cpus=2)
        yield nodes


@pytest.fixture
def cpu_node(_one_cpu_node):
    """The shared cluster of one node with two CPUs, for Ray Data and batch jobs."""
    from tests.support.clusters import client_environment

    with client_environment():
        yield _one_cpu_node
