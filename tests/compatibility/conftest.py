import pytest

from tests.compatibility.releases import RECIPE, one_node_cluster


@pytest.fixture(scope="package")
def checkpoint(checkpoint_of):
    return checkpoint_of(RECIPE)


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with one_node_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes
