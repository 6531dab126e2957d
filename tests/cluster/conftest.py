import pytest

from tests.support.clusters import Nodes, client_environment
from tests.support.hub import StandInHub


@pytest.fixture(scope="package")
def _three_gpu_nodes(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("cluster")) as nodes:
        for _ in range(3):
            nodes.add(num_cpus=2, num_gpus=1)
        yield nodes


@pytest.fixture(scope="module")
def nodes(_three_gpu_nodes):
    """The shared cluster of three nodes. Each has one logical GPU, so ranks spread over them."""
    with client_environment():
        yield _three_gpu_nodes


@pytest.fixture
def hub():
    with StandInHub() as hub:
        yield hub
