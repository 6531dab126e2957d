"""The parts of `python -m benchmarks.gpu` that run without a GPU."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.speed import Work
from benchmarks.random_models import DEEPSEEK, PHI, bytes_per_token, tensor_shapes
from foveate.models.families.loader import read_model_config
from foveate.models.loading.checkpoint import Checkpoint
from tests.support.recipes import SHARED, needs_shared

ROOT = Path(__file__).parents[2]


def test_the_table_on_tiny_models(monkeypatch):
    monkeypatch.setattr(command, "bandwidth", lambda _: 1e10)
    monkeypatch.setattr("benchmarks.gpu.speed.IMAGE_SIZE", (300, 200))
    models = [replace(model, sizes={}) for model in (PHI, DEEPSEEK)]
    work = Work(runs=1, new_tokens=24, images=1, tokens_per_image=2)
    rows = [line.split(" | ") for line in command.speed_table(models, work, torch.device("cpu"))][
        3:
    ]
    assert [row[1] for row in rows] == ["Foveate", "Foveate, int8", "transformers"] * 2
    assert all(" ms, after " in row[2] and float(row[3]) for row in rows[:5])
    assert rows[5][2].startswith("has no such architecture")


@needs_shared
@pytest.mark.parametrize("model", [PHI, DEEPSEEK], ids=lambda model: model.name)
def test_the_models_have_the_published_sizes(tmp_path, model):
    published = read_model_config(Checkpoint(SHARED / model.recipe / "published"))
    config = model.save_config(tmp_path)
    assert tensor_shapes(config) == tensor_shapes(published)
    assert (config.tower, config.decoder.attention) == (
        published.tower,
        published.decoder.attention,
    )
    assert config.decoder.experts == published.decoder.experts


def test_the_bytes_of_a_decode_step_by_hand(tmp_path):
    phi = 32 * (4 * 3072**2 + 3 * 3072 * 8192) + 32064 * 3072 + 1000 * 32 * 2 * 3072
    experts = 11 * (6 + 2) * 3 * 1280 * 896 + 3 * 1280 * 6848
    deepseek = 12 * 4 * 1280**2 + experts + 129280 * 1280 + 1000 * 12 * 2 * 1280
    for model, numbers in ((PHI, phi), (DEEPSEEK, deepseek)):
        config = model.save_config(tmp_path / model.recipe)
        assert bytes_per_token(config, 1000, 2, 2) == pytest.approx(2 * numbers, rel=3e-3)


def test_a_fallback_to_a_reference_kernel_is_a_failure():
    warnings = command.WarningRecorder()
    for message in ("SELF-CHECK FAILED: the GPU kernel route", "max_model_len is 9000"):
        warnings.handle(logging.makeLogRecord({"msg": message}))
    assert warnings.raised == ["SELF-CHECK FAILED: the GPU kernel route"]


@pytest.mark.slow
def test_its_suites_pass_without_ray_or_the_extension(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise ImportError('Ray is not installed')")
    absent = ["fastapi", "pydantic", "typer", "llguidance", "pillow_heif", "pyarrow"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({[*absent, 'foveate.models.kernels._cpu']}))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # Without a GPU the real sizes are slow tests, which leaves their suite empty.
    suites = {
        name: arguments for name, arguments in command.SUITES.items() if "real sizes" not in name
    }
    table = {"table": [__file__, "-k", "table"], "a missing file": ["tests/test_nothing.py"]}
    assert command.run_tests(suites | table) == ["a missing file"]


@pytest.mark.slow
def test_it_refuses_to_run_without_a_gpu():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu"], cwd=ROOT, env=environment, capture_output=True
    )
    assert done.returncode == 1 and b"torch sees no GPU" in done.stderr
