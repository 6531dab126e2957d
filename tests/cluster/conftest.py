import os
from unittest import mock

import pytest

from foveate.cluster.embedded import quiet_ray
from tests.support.clusters import Nodes
from tests.support.hub import StandInHub


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Three nodes with a logical GPU each, so that an engine's ranks are on different ones."""
    # Scripts that connect to it inherit the quiet settings, and so look for no outside address.
    folder = tmp_path_factory.mktemp("cluster")
    with mock.patch.dict(os.environ), quiet_ray(), Nodes(folder) as nodes:
        for _ in range(3):
            nodes.add(num_cpus=2, num_gpus=1, object_store_memory=2**27)
        yield nodes


@pytest.fixture
def hub():
    with StandInHub() as hub:
        yield hub
