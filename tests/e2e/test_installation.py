"""Foveate as it is installed, run outside the checkout.

Each environment reuses the current dependencies, since a test cannot download torch six times.
"""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.checkpoints import internvl, qwen_vl, smolvlm2
from tests.support.checkpoints.idefics3 import Case
from tests.support.clusters import ROOT
from tests.support.jobs import PROMPT, column_by_id
from tests.support.pictures import picture
from tests.support.server import Server, about

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """From the last commit, as a user would get it."""
    if not (shutil.which("uv") and (ROOT / ".git").exists()):
        pytest.skip("needs uv, and a git clone")
    clone = tmp_path_factory.mktemp("source") / "clone"
    run("git", "clone", ROOT, clone)
    run("uv", "build", "--python", sys.executable, cwd=clone)
    (wheel,), (sdist,) = (clone.glob(f"dist/*{ending}") for ending in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_ask_batch_and_serve(sources, source, installer, tiny, tiny_reference, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/foveate"
    tools = {"pip": [python, "-m", "pip", "install"], "uv": ["uv", "pip", "install", "-p", python]}
    run(*tools[installer], "--no-deps", sources[source], cwd=tmp_path)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    # A folder that a .pth file names is not searched for .pth files, so the checkout is hidden.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert {path.name for path in packages.glob("[cdfmptw]*[!o]")} <= {
        *("foveate", "pip", "pkg_resources", "distutils-precedence.pth")
    }
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": environment}
    found = run(
        python, "-c", "import foveate.models.kernels._cpu as m; print(m.__file__)", **outside
    )
    assert Path(found.stdout).is_relative_to(packages)

    (tmp_path / "images").mkdir()
    (image := picture(50, 40)).save(tmp_path / "images/a.png")
    tokens = tiny_reference.answer(Case(PROMPT, [image]), 4).token_ids
    expected = tiny_reference.processor.decode(tokens, skip_special_tokens=True)
    flags = ["--model", tiny, "--prompt", PROMPT, "--max-tokens", 4, "--ignore-eos"]
    assert run(command, "ask", "images/a.png", *flags, **outside).stdout.split() == expected.split()
    run(command, "batch", "images", "out", *flags, **outside)
    assert [*column_by_id(tmp_path / "out", "generated_text").values()] == [expected]
    run(command, "report", "out", **outside)
    assert "<img" in (tmp_path / "out/_report.html").read_text()
    with Server(tmp_path, tiny, program=[command]) as server:
        answer = server.chat(str(tiny), about(image), 4, {"ignore_eos": True})
        assert answer.choices[0].message.content == expected
        assert re.search("<title>Foveate", server.get("/").text)


def declared_distributions():
    """The installed distributions that pyproject.toml's dependencies require, directly or not."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pending = [*map(Requirement, project["dependencies"])]
    found = {}
    while pending:
        required = pending.pop()
        distribution = metadata.distribution(required.name)
        for extra in ("", *required.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                needs = map(Requirement, distribution.requires or ())
                pending += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return found.values()


@pytest.fixture(scope="module")
def bare_python(sources, tmp_path_factory):
    """Has Foveate and its declared dependencies, and none of the development packages."""
    venv = tmp_path_factory.mktemp("bare")
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin/python"
    run("uv", "pip", "install", "-p", python, "--no-deps", sources["wheel"])
    (packages,) = venv.glob("lib/*/site-packages")
    for distribution in declared_distributions():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return python


_ANSWER = """
import importlib.util, json, sys
from foveate import LLM, SamplingParams

assert not any(map(importlib.util.find_spec, ["torchvision", "num2words", "pytest", "scipy"]))
content = [{"type": "image", "image": "a.png"}, sys.argv[2]]
params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
with LLM(sys.argv[1], model_impl="transformers", dtype="float32") as llm:
    (output,) = llm.chat([{"role": "user", "content": content}], params)
print(json.dumps(output.outputs[0].token_ids))
"""


@pytest.mark.parametrize("family", [qwen_vl, internvl, smolvlm2], ids=lambda f: f.__name__)
def test_the_transformers_backend_needs_only_declared_packages(family, bare_python, tmp_path):
    folder = family.save_tiny_checkpoint(tmp_path / "model")
    (image := picture(90, 50)).save(tmp_path / "a.png")
    done = run(bare_python, "-I", "-c", _ANSWER, folder, PROMPT, cwd=tmp_path)
    expected = family.reference(folder).answer(Case(PROMPT, [image]))
    assert json.loads(done.stdout) == expected.token_ids
