"""What the tests and `make_fixtures.py` share: the releases, the checkpoint and the cluster."""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

from foveate.cluster.embedded import quiet_ray
from tests.support.clusters import Nodes

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/surface.json"))
# The batch records hold digests of this checkpoint's files, so they must never change.
RECIPE = "h2ovl_800m"


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


@contextlib.contextmanager
def one_node_cluster(folder):
    with mock.patch.dict(os.environ), quiet_ray(), Nodes(folder) as nodes:
        nodes.add(num_cpus=2, num_gpus=0, object_store_memory=2**27)
        yield nodes
