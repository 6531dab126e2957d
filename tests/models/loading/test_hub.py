"""Downloads, through the real hub client in a subprocess, from a fake hub."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from foveate import ModelError
from foveate.models.files import FileRequest, resolve_files
from tests.support.checkpoints.idefics3 import save_tiny_checkpoint
from tests.support.hub import StandInHub

SCRIPT = """
import sys
from foveate.models.files import FileRequest, resolve_files
model, revision, cache = (argument or None for argument in sys.argv[1:])
try:
    print(resolve_files(FileRequest(model=model, revision=revision, download_dir=cache)).folder)
except ValueError as error:
    print(error)
"""


@pytest.fixture
def hub(tiny_copy):
    for spare in ("pytorch_model.bin", "model.onnx", "vocab.json", "consolidated.safetensors"):
        (tiny_copy / spare).write_text("not needed")
    with StandInHub() as hub:
        hub.publish("acme/tiny", tiny_copy)
        yield hub


@pytest.fixture
def resolve(hub, tmp_path):
    def run(name="acme/tiny", revision="", download_dir="", **variables):
        kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, name, revision, str(download_dir)],
            env=kept | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")} | variables,
            capture_output=True,
            text=True,
            check=True,
        )
        run.errors = done.stderr
        return done.stdout.strip()

    return run


def test_only_the_needed_files_are_fetched_and_only_once(hub, resolve, tiny):
    folder = Path(resolve(TQDM_POSITION="-1"))  # draws bars without a terminal
    assert "model.safetensors" in resolve.errors
    assert {path.name for path in folder.iterdir()} == {path.name for path in tiny.iterdir()}
    assert resolve() == str(folder)
    assert set(hub.downloads.values()) == {1}


def test_a_sharded_revision_into_a_download_dir(hub, resolve, tmp_path):
    sharded = save_tiny_checkpoint(tmp_path / "sharded", shard_size="40KB")
    commit = hub.publish("acme/tiny", sharded, "v2")
    folder = Path(resolve(revision="v2", download_dir=tmp_path / "downloads"))
    assert folder.is_relative_to(tmp_path / "downloads")
    assert folder.name == commit
    assert {path.name for path in folder.iterdir()} == {path.name for path in sharded.iterdir()}


def test_the_cache_serves_offline_and_when_the_hub_is_down(hub, resolve):
    assert "HF_HUB_OFFLINE is set" in resolve(HF_HUB_OFFLINE="1")
    folder = resolve()
    assert resolve(HF_HUB_OFFLINE="1") == folder
    hub.__exit__()
    assert resolve() == folder
    (Path(folder) / "model.safetensors").unlink()
    assert "cannot be reached" in resolve()


def test_each_refusal_is_one_sentence(hub, resolve, tiny):
    hub.publish("acme/gated", tiny)
    hub.gated["acme/gated"] = "hf_secret"
    messages = {
        "neither a folder nor a model": resolve("acme/absent"),
        "check the name": resolve("not a name"),
        "no revision 'v9'": resolve(revision="v9"),
        "is gated": resolve("acme/gated"),
    }
    for expected, message in messages.items():
        assert expected in message
        assert "\n" not in message and ". " not in message
    assert Path(resolve("acme/gated", HF_TOKEN="hf_secret")).is_dir()


def test_a_path_that_is_no_folder_never_goes_to_the_hub(tmp_path):
    with pytest.raises(ModelError, match="is not a folder"):
        resolve_files(FileRequest(model=str(tmp_path / "absent")))
