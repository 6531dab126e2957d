"""Reads the Dockerfile and copies its build context, without a Docker engine."""

import fnmatch
import re
import shutil
from pathlib import Path

from tests.support.clusters import ROOT


def stages():
    """Each stage's instructions as (keyword, text). Stage 0 is the part before the first FROM."""
    text = re.sub(r"(?m)^\s*#.*\n", "", (ROOT / "deploy/Dockerfile").read_text())
    found = [[]]
    for line in filter(None, text.replace("\\\n", " ").splitlines()):
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            found.append([])
        found[-1].append((keyword, rest))
    return found


def texts_of(keyword):
    return [text for stage in stages() for found, text in stage if found == keyword]


def build_arguments():
    return dict(text.split("=") for text in texts_of("ARG") if "=" in text)


def copy_context(target):
    """Applies .dockerignore, in which the last pattern that matches a path decides."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]

    def matches(path, pattern):
        if pattern.startswith("**/"):
            return fnmatch.fnmatch(path.name, pattern[3:])
        return len(path.parts) == len(Path(pattern).parts) and path.match(pattern)

    def is_ignored(path):
        matching = [pattern for pattern in patterns if matches(path, pattern.lstrip("!"))]
        return bool(matching) and not matching[-1].startswith("!")

    def ignored(folder, names):
        return [name for name in names if is_ignored(Path(folder, name).relative_to(ROOT))]

    return shutil.copytree(ROOT, target, symlinks=True, ignore=ignored)
