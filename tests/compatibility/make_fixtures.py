"""Writes a release's fixtures by running the code of this checkout. See README.md."""

import argparse
import json
import tempfile
from pathlib import Path

import yaml

from tests.compatibility import surface
from tests.compatibility.make_batch_folders import write_batch_folders
from tests.compatibility.releases import HERE, RECIPE
from tests.support.checkpoints.recipes import CARRIED, materialize
from tests.support.clusters import Nodes


def write_surface(release, checkpoint):
    sections = {
        "python_api": surface.python_api(),
        "engine_options": surface.engine_options(),
        "config_keys": surface.config_keys(),
        "commands": surface.commands(),
        "outputs": surface.outputs(checkpoint),
        "server": surface.server(checkpoint),
    }
    blocks = []
    for section, names in sections.items():
        # One name to a line, so that a search shows its facts.
        lines = [f"    {json.dumps(name)}: {json.dumps(names[name])}" for name in sorted(names)]
        blocks.append(f'  "{section}": {{\n' + ",\n".join(lines) + "\n  }")
    (release / "surface.json").write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def write_config_values(release):
    settings = yaml.safe_load((release / "server.yaml").read_text())
    used = set(settings)
    for model in settings["models"]:
        if isinstance(model, dict):
            used |= {f"models[].{name}" for name in model}
            used |= {f"models[].autoscaling.{name}" for name in model.get("autoscaling", {})}
    if unused := surface.config_keys().keys() - used:
        raise SystemExit(f"Add these keys to server.yaml: {', '.join(sorted(unused))}.")
    values = surface.load_config(release / "server.yaml")
    (release / "server_values.json").write_text(json.dumps(values, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="the name of its folder, which holds a server.yaml")
    release = HERE / parser.parse_args().release
    write_config_values(release)
    with tempfile.TemporaryDirectory() as scratch, Nodes(Path(scratch)) as cluster:
        checkpoint = materialize(CARRIED / RECIPE, Path(scratch, "model"))
        cluster.add(num_cpus=2)
        with cluster.job():
            write_surface(release, checkpoint)
            write_batch_folders(release, checkpoint, cluster)


if __name__ == "__main__":
    main()
