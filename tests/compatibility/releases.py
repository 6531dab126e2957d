"""What the tests and `make_fixtures.py` share: the releases and a job's workspace."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/surface.json"))
# The batch records hold digests of this checkpoint's files, so they must never change.
RECIPE = "h2ovl_800m"
# Where the batch jobs ran. Their records and some of their ids hold this path.
ORIGIN = "/tmp/foveate-fixtures"
HUB_FOLDER = "downloads/models--org--tiny"
HUB_COMMIT = "1" * 40


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def add_model(workspace, checkpoint):
    """Puts the checkpoint in `model`, and also in a hub cache, `downloads`, as `org/tiny`."""
    shutil.copytree(checkpoint, workspace / "model")
    shutil.copytree(checkpoint, workspace / HUB_FOLDER / "snapshots" / HUB_COMMIT)
    set_hub_branch(workspace, HUB_COMMIT)


def set_hub_branch(workspace, commit):
    references = workspace / HUB_FOLDER / "refs"
    references.mkdir(exist_ok=True)
    (references / "main").write_text(commit)


@contextlib.contextmanager
def working_offline_in(workspace):
    with (
        contextlib.chdir(workspace),
        mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"),
        # huggingface_hub reads the variable only when it is imported.
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        yield


def read_rows(folder):
    """Returns an output folder's rows as JSON values."""
    return json.loads(json.dumps(pq.read_table(folder).to_pylist(), default=str))
