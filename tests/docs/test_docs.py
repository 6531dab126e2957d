"""The manual: its links resolve, its messages exist, and its commands run."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.clusters import ROOT, Nodes, client_environment
from tests.support.server import Server

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# These need a GPU, a bucket, Kubernetes or a large download, or are the tests themselves.
ELSEWHERE = re.compile(r"microsoft/|s3://|kubectl|docker|server\.yaml|pytest|pip |benchmarks|ruff")
PAGES_TO_RUN = [
    "README.md",
    "docs/api.md",
    "docs/batch.md",
    "docs/ray-data.md",
    "docs/from-ray-data-llm.md",
    "docs/serving.md",
]


def anchors(text):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links():
    broken = []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED.sub("", text)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert not [p.name for p in ROOT.glob("docs/*.md") if p.name not in PAGES[ROOT / "README.md"]]


def test_source_paths_exist():
    pattern = (
        r"`((?:benchmarks|cluster|deploy|foveate|models|processors|tests|workers)/[a-z\d_./-]*)`"
    )
    paths = {path for text in PAGES.values() for path in re.findall(pattern, text)}
    assert len(paths) > 30
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_troubleshooting_quotes_real_messages():
    folders = ("cluster", "deploy", "models", "processors", "workers")
    trees = (
        ast.parse(path.read_text()) for name in folders for path in ROOT.glob(f"{name}/**/*.py")
    )
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(str(node.value) for node in nodes)
    cells = re.findall(r"^\| (`.*?`) \|", PAGES[ROOT / "docs/troubleshooting.md"], re.MULTILINE)
    pieces = [piece.strip() for cell in cells for piece in re.split("`, `|`|…", cell)]
    assert len(cells) > 30 and not [piece for piece in pieces if piece not in strings]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_TO_RUN)
def test_the_code_blocks_of_a_page_run_in_order(page, smolvlm, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = FENCED.findall(PAGES[ROOT / page])
    scripts = (code.replace("\\\n", "") for kind, code in blocks if kind == "sh")
    lines = [
        line for script in scripts for line in script.splitlines() if not ELSEWHERE.search(line)
    ]
    program = "\n".join(code for kind, code in blocks if kind == "python")
    assert lines or program
    for line in lines:
        name, *arguments = shlex.split(re.sub(r"^uv run (--extra \w+ )?", "", line), comments=True)
        assert name == "foveate"
        if arguments[0] == "serve":
            with Server(tmp_path, *arguments[1:]) as server:
                assert server.get("/").ok and server.get("/health").ok
        else:
            subprocess.run([sys.executable, "-m", name, *arguments], cwd=tmp_path, check=True)
    with client_environment(), Nodes(tmp_path) as nodes:
        if "import ray" in program:  # a plain `ray.init()` would contact outside addresses
            nodes.add(num_cpus=2, separate_home=False)
            os.environ["RAY_ADDRESS"] = nodes.address
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
