"""`python -m benchmarks.gpu`, rehearsed on a CPU."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from benchmarks.gpu import parity, speed, tiles
from benchmarks.gpu.results import Results
from benchmarks.gpu.runner import Context, FallbackRecorder
from benchmarks.gpu.tasks import STAGES, Sweep, all_tasks
from benchmarks.support.random_models import DEEPSEEK, PHI, bytes_per_token, tensor_shapes
from foveate.models.families.loader import read_model_config
from foveate.models.families.registry import FAMILIES
from foveate.models.kernels.gpu import launch
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints.recipes import SHARED, needs_shared
from tests.support.gpu import needs_triton

pytestmark = needs_triton
ROOT = Path(__file__).parents[2]


class Peer(BaseHTTPRequestHandler):
    """An OpenAI endpoint that takes a millisecond for each token."""

    def do_GET(self):
        self.reply({"data": [{"id": "peer-model"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        time.sleep(body["max_tokens"] / 1000)
        choice = {"finish_reason": "length", "message": {"content": "a"}}
        usage = {"prompt_tokens": 17, "completion_tokens": body["max_tokens"]}
        self.reply({"choices": [choice], "usage": usage})

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.bodies = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def context(tmp_path):
    (tmp_path / "out").mkdir()
    return Context(Results(tmp_path / "out"), tmp_path, rehearsal=True)


def rehearse(tmp_path, *arguments, absent=()):
    """Without Ray or a web stack, like the machine that has the GPU."""
    (tmp_path / "ray.py").write_text("raise ImportError('Ray is not installed')")
    absent = ["fastapi", "pydantic", "typer", "pillow_heif", "pyarrow", *absent]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    paths = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--output", tmp_path / "out"]
    done = subprocess.run(
        [*command, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.endswith("Passed.\n"), done.stdout + done.stderr
    return Results(tmp_path / "out").tables()


def test_a_task_of_every_stage(tmp_path, peer):
    names = ["tests: FP8", "parity: Qwen", "2B in", "peer", "profile", "nccl", "tiles: expanded"]
    tables = rehearse(tmp_path, "--peer", peer.url, "--match", *names)
    assert {row["Task"].partition(":")[0] for row in tables["Tasks"]} == set(STAGES)
    engines = [row["Engine"] for row in tables[speed.IMAGES_TABLE] if row["Images/s"] > 0]
    assert engines[:3] == [peer.url, "Foveate", "transformers"]
    for engine in engines[:2]:
        rows = (row for row in tables[speed.DECODE_TABLE] if row["Engine"] == engine)
        timed = [(row["Requests"], row["Sequences"]) for row in rows if row["Tokens/s"] > 0]
        assert timed == [(kind, count) for kind in speed.KINDS for count in (1, 3)]
    assert any(body.get("frequency_penalty") for body in peer.bodies)
    assert "image_url" in peer.bodies[0]["messages"][0]["content"][0]
    assert (tmp_path / "out/profiles/images.json.gz").stat().st_size
    assert "| gloo | 2 |" in (tmp_path / "out/report.md").read_text()


@pytest.mark.slow
def test_every_task_without_the_extension_or_llguidance(tmp_path, tiny):
    absent = ["aiohttp", "av", "llguidance", "pypdfium2", "foveate.models.kernels._cpu"]
    tables = rehearse(tmp_path, "--model", tiny, "--deadline", "850", absent=absent)
    assert len(tables["Tasks"]) == len(list(all_tasks(tiny, None, None)))
    compared = {row["Family"] for row in tables["Mean error of a logprob in torch.bfloat16"]}
    assert compared >= {family.model_type for family in FAMILIES}
    assert "without llguidance" in str(tables[speed.DECODE_TABLE])


FAULTY_TASKS = """
import logging, os, signal, subprocess, time
def crash(context):
    context.report("Rows", {"From": "before the crash"})
    os.kill(os.getpid(), signal.SIGKILL)
def hang(context):
    context.report("Children", {"Pid": subprocess.Popen(["sleep", "60"]).pid})
    time.sleep(60)
def fall_back(context):
    logging.getLogger("foveate.models").warning("SELF-CHECK FAILED: the GPU kernel route")
def count(context):
    context.report("Rows", {"From": f"a run at {time.monotonic()}"})
"""
RUN_FAULTY_TASKS = """
import sys
from benchmarks.gpu import __main__ as command, runner
def task(name, seconds=60):
    return runner.Task("speed", name, f"faulty:{name}", seconds=seconds)
runner._PRELOADED[:] = ["benchmarks.gpu.runner"]
command.all_tasks = lambda *_: [task("crash"), task("hang", 2), task("fall_back"), task("count")]
command.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_it_goes_on_after_a_failure_and_resumes(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_TASKS)
    results = Results(tmp_path / "out")

    def run(*arguments):
        program = f"import sys; sys.path.append({str(tmp_path)!r})\n{RUN_FAULTY_TASKS}"
        command = [sys.executable, "-c", program, "--rehearse", "--output", results.folder]
        return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)

    late = run("--deadline", "0")
    assert late.returncode == 0 and "The deadline left 4 of the tasks" in late.stdout
    assert "FAILED: crash; hang; fall_back." in run().stderr
    tables = results.tables()
    notes = [row["Note"] for row in tables["Tasks"]]
    assert "SIGKILL" in notes[0] and notes[1] == "out of time" and "kernel route" in notes[2]
    assert tables["Rows"][0] == {"From": "before the crash"} and len(tables["Rows"]) == 2
    pid = tables["Children"][0]["Pid"]
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert run("--match", "count", "crash").returncode == 1
    assert results.tables()["Rows"] == tables["Rows"][::-1]  # only the one that failed ran again


def test_parity_finds_a_fault_that_only_16_bits_have(context):
    (family,) = (family for family in FAMILIES if family.model_type == "qwen2_vl")

    class CoarseKernels(Kernels):
        def rms_norm(self, x, weight, eps):
            return super().rms_norm(x.to(torch.float8_e5m2).to(x.dtype), weight, eps)

    def select(device, dtype, *_):
        return CoarseKernels(device, dtype)

    faulty = mock.patch.object(parity.loading, "select_kernels", select)
    with faulty, pytest.raises(AssertionError, match="and that of transformers is"):
        parity.tiny(context, family)


def test_the_kernels_read_the_swept_tiles(context, monkeypatch):
    times = iter([5.0, 1.0, 3.0])  # of the default, of more columns, and of fewer
    monkeypatch.setattr(tiles, "_seconds", lambda *_: next(times))
    tiles.tune(context, Sweep("gated matmul", "mistral-7b", 1, "int4"))
    card = SimpleNamespace(name="rehearsal", multi_processor_count=1, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(launch, "TUNED_TILES", context.results.folder / "tuned_tiles.json")
    from foveate.models.kernels.gpu import matmul

    def columns(rows):
        scheme = tiles.scheme_for("int4", "decoder")
        make = tiles.CaseInputs(Kernels(context.device, torch.float16), torch.float16)
        matrix = make.matrix(8, 8, scheme=scheme, gated=True)
        gpu = launch.GpuProperties.of(context.device)
        return matmul._choose_tile(gpu, torch.float16, matrix, rows).columns

    assert columns(1) == 64
    card.name = "another card"
    assert columns(1) == 32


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
    warnings = FallbackRecorder()
    for message in ("SELF-CHECK FAILED: the GPU kernel route", "max_model_len is 9000"):
        warnings.handle(logging.makeLogRecord({"msg": message}))
    assert warnings.raised == ["SELF-CHECK FAILED: the GPU kernel route"]


@pytest.mark.slow
def test_it_refuses_to_run_without_a_gpu():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu"], cwd=ROOT, env=environment, capture_output=True
    )
    assert done.returncode == 1 and b"torch sees no GPU" in done.stderr
