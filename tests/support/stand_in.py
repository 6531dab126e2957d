"""Ray clusters whose model only sleeps, for soaks and benchmarks of the batch job itself."""

import contextlib
import os
from unittest import mock

from tests.support.clusters import NODE_VARIABLES, ROOT, Nodes, client_environment


@contextlib.contextmanager
def stand_in_cluster(folder, rows_per_second="inf", workers=3):
    """The head has no CPUs, so it runs no model. Nodes that are added later sleep too."""
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "benchmarks/stand_in")]),
        "STAND_IN_ROWS_PER_SECOND": str(rows_per_second),
    }
    with mock.patch.dict(NODE_VARIABLES, variables), Nodes(folder) as nodes:
        for cpus in [0] + [4] * workers:
            nodes.add(num_cpus=cpus, object_store_memory=2**29)
        with client_environment():
            yield nodes
