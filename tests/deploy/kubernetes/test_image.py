"""Checks of the Dockerfile and the workflows that need neither Docker nor GitHub Actions."""

import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from string import Template

import pytest
from packaging.requirements import Requirement

from tests.support.clusters import ROOT
from tests.support.kubernetes.dockerfile import build_arguments, copy_context, stages
from tests.support.programs import need_programs


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_shell_steps_pass_shellcheck():
    need_programs("shellcheck")
    for stage in stages()[1:]:
        # A variable that the stage does not declare would be empty, which shellcheck then reports.
        settings = [text for keyword, text in stage if keyword in ("ARG", "ENV")]
        names = [word.split("=")[0] for text in settings for word in shlex.split(text)]
        lines = [f"export {name}=given" for name in names if name != "PATH"]
        lines += [text for keyword, text in stage if keyword == "RUN"]
        flags = ["--shell=sh", "--enable=check-unassigned-uppercase"]
        output_of("shellcheck", *flags, "-", input="\n".join(lines))


def test_the_workflows_pass_actionlint():
    need_programs("actionlint")
    output_of("actionlint", *(ROOT / ".github/workflows").iterdir())


def test_the_ci_scripts_pass_shellcheck():
    need_programs("shellcheck")
    output_of("shellcheck", ".ci/run", ".ci/install", cwd=ROOT)


@pytest.mark.parametrize("package", ["ray", "torch"])
def test_the_project_allows_the_pinned_version(package):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = [entry for entry in map(Requirement, listed) if entry.name == package]
    assert build_arguments()[f"{package.upper()}_VERSION"] in requirement.specifier


def test_the_context_has_every_package_and_nothing_else(tmp_path):
    context = copy_context(tmp_path / "context")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["setuptools"]["package-dir"].values()
    expected = {*packages, "pyproject.toml", "README.md", "LICENSE"}
    assert {path.name for path in context.iterdir()} == expected
    assert not list(context.rglob("*.so"))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_install_steps_give_a_foveate_that_answers(tmp_path, tiny):
    """Runs the build stage's commands, except that torch comes from pip's configured source."""
    need_programs("g++")
    venv, context, arguments = tmp_path / "venv", copy_context(tmp_path / "src"), build_arguments()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | arguments | {"PATH": path, "PYTHONPATH": ""}
    for keyword, text in stages()[1]:
        if keyword == "ENV":
            for name, value in (word.split("=") for word in shlex.split(text)):
                environment[name] = Template(value).substitute(environment)
            environment["VIRTUAL_ENV"] = str(venv)
        elif keyword == "RUN":
            is_torch = "--torch-backend" in text
            if is_torch:
                torch = f"torch=={arguments['TORCH_VERSION']}"
                output_of(venv / "bin/pip", "install", "--no-compile", torch)
            variables = environment | ({"UV_OFFLINE": "1"} if is_torch else {})
            output_of("sh", "-c", text, cwd=context, env=variables)

    def run(program, *words):
        return output_of(venv / "bin" / program, *words, cwd=tmp_path, env=environment)

    assert arguments["RAY_VERSION"] in run("ray", "--version")
    assert list(venv.glob("lib/*/site-packages/foveate/deploy/gateway/playground.html"))
    run("python", "-c", "from foveate import build_app")
    run("ray", "kuberay-autoscaler", "--help")
    image = ROOT / "examples/images/house.png"
    question = ["ask", image, "--model", tiny, "--prompt", "What?", "--max-tokens", "8"]
    expected = output_of(sys.executable, "-m", "foveate", *question)
    assert run("foveate", *question) == expected != "\n"
