"""A pytest plugin that runs the whole default tier in parallel, with pytest-xdist.

Any selection (a path, `-k` or `-m`) runs in one process, unless `-n` is given.
"""

import pytest

# One more than CI's two cores, since tests also wait for servers to start and stop.
WORKERS = 3
# Each group runs on one worker, so that its cluster or server starts once. Groups start in this
# order, the longest first. Every other file is a group by itself.
GROUPS = [
    # the `nodes` fixture
    (
        "tests/cluster/node/",
        "tests/cluster/parallel/test_life_cycle.py",
        "tests/cluster/parallel/test_tensor_parallel.py",
        "tests/cluster/test_built_families.py",
        "tests/cluster/test_serving.py",
        "tests/cluster/test_transformers_tower.py",
    ),
    # the `cpu_node` fixture
    (
        "tests/cluster/batch/test_pages.py",
        "tests/cluster/batch/test_s3.py",
        "tests/cluster/data/",
        "tests/compatibility/",
        "tests/examples/",
    ),
    # the `server` fixture
    (
        "tests/deploy/gateway/playground/",
        "tests/deploy/kubernetes/test_monitoring.py",
        "tests/deploy/metrics/",
        "tests/deploy/protocol/",
        "tests/deploy/test_benchmarks.py",
    ),
    ("tests/cluster/batch/test_faults.py",),
    ("tests/deploy/test_operations.py",),
    ("tests/foveate/cli/test_commands.py",),
    ("tests/e2e/test_smolvlm.py",),
    ("tests/e2e/test_reference_cases.py",),
    ("tests/cluster/parallel/test_two_hosts.py",),
]


def group_index(node_id):
    return next((n for n, paths in enumerate(GROUPS) if node_id.startswith(paths)), len(GROUPS))


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    option = config.option
    if config.pluginmanager.has_plugin("xdist") and not hasattr(config, "workerinput"):
        is_selection = option.file_or_dir or option.keyword or option.markexpr != "not slow"
        if option.numprocesses is None and not is_selection and not option.usepdb:
            option.numprocesses = WORKERS
        option.loadscopereorder = False
    return (yield)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: group_index(item.nodeid))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class GroupScheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            index = group_index(nodeid)
            return GROUPS[index][0] if index < len(GROUPS) else super()._split_scope(nodeid)

    return GroupScheduling(config, log)
