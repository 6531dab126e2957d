"""Runs batch jobs halfway, and keeps their inputs and output folders. Part of `make_fixtures`."""

import datetime
import io
import json
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.compatibility.releases import ORIGIN, add_model, read_rows, working_offline_in
from tests.compatibility.surface import run_command
from tests.support.pictures import encoded, picture

FINISHED_ROWS = 2
# Each has another number of tiles, so the prompt tokens show which image a row got.
SIZES = {"a": (4, 4), "b": (8, 4), "c": (4, 12), "d": (16, 4)}
IMAGES = {name: encoded(picture(*size)) for name, size in SIZES.items()}
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "dog"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 9},
        "share": {"enum": [0.25, 0.5]},
        "sharp": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 2},
        "box": {
            "type": "object",
            "properties": {"x": {"enum": [1, 2]}},
            "required": ["x"],
            "additionalProperties": False,
        },
        "mixed": {"enum": [1, "one"]},
        "error": {"type": "boolean"},
    },
    "required": ["kind", "count", "share", "sharp", "tags", "box", "mixed", "error"],
    "additionalProperties": False,
}
TEMPLATE = "{% for one in messages %}<|prompt|>{{ one.content }}<|end|>{% endfor %}<|answer|>"
SHORT = "--model model --max-tokens 3"
ASK = f"{SHORT} --prompt 'What is this?'"
# Each job's input, and its flags.
JOBS = {
    "folder": ("inputs/images", ASK),
    "glob": ("inputs/**/*.png", ASK),
    "csv_killed": ("inputs/questions.csv", f"{SHORT} --prompt '{{question}} Be brief.'"),
    "tsv": (
        "inputs/pairs.tsv",
        f"{SHORT} --encoding cp1252 --prompt-column question --id-column shop --id-column item "
        "--image-column front --image-column back",
    ),
    "json_lines": ("inputs/rows.jsonl", SHORT),
    "parquet_bytes": ("inputs/bytes.parquet", ASK),
    "parquet_paths": ("inputs/paths.parquet", ASK),
    "shards": ("inputs/shards", f"{SHORT} --prompt 'Is this {{txt}}?'"),
    "json_schema": (
        "inputs/images",
        "--model model --prompt 'Answer in JSON.' --json-schema inputs/schema.json",
    ),
    "choices": ("inputs/images", "--model model --prompt 'Is it a cat?' --choices yes,no"),
    "hub_model": (
        "inputs/images",
        "--model org/tiny --revision main --download-dir downloads --max-tokens 3 --prompt What?",
    ),
    "all_settings": (
        "inputs/images",
        f"{ASK} --system-prompt 'Be brief.' --chat-template inputs/template.jinja "
        """--hf-overrides '{"llm_config": {"rms_norm_eps": 0.0001}}' --dtype float32 """
        """--quantization int8 --detail high --mm-processor-kwargs '{"max_dynamic_patch": 3}' """
        "--min-tokens 1 --temperature 0.5 --top-p 0.9 --top-k 20 --min-p 0.01 --seed 5 "
        "--presence-penalty 0.1 --frequency-penalty 0.2 --repetition-penalty 1.1 --stop END "
        """--stop-token-ids 7 --logit-bias '{"11": -2}' --no-skip-special-tokens """
        """--structured-outputs '{"regex": "[a-z ]+"}'""",
    ),
}
# The command, with a SIGKILL between writing a part and renaming it. That leaves the most behind.
KILLED_COMMAND = """
import os, runpy, signal, sys

def kill_before_renaming_a_part(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".parquet"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_renaming_a_part)
runpy.run_module("foveate", run_name="__main__")
"""


def write_batch_folders(release, checkpoint, cluster):
    workspace = Path(ORIGIN)
    kept = release / "batch"
    workspace.mkdir()
    try:
        add_model(workspace, checkpoint)
        write_inputs(workspace / "inputs")
        shutil.copytree(workspace / "inputs", kept / "inputs")
        with working_offline_in(workspace):
            jobs = {name: run_job(name, kept / name, cluster.address) for name in JOBS}
        (kept / "jobs.json").write_text(json.dumps(jobs, indent=2) + "\n")
    finally:
        shutil.rmtree(workspace)


def run_job(name, destination, address):
    """Keeps the half-finished folder. Then finishes the job, to see which rows it adds."""
    source, flags = JOBS[name]
    arguments = [source, name, *shlex.split(flags)]
    command = ["batch", *arguments, "--address", address]
    status, printed = run_command(*command, "--limit", FINISHED_ROWS)
    assert status == 0, printed
    if name.endswith("_killed"):
        killed = subprocess.run([sys.executable, "-c", KILLED_COMMAND, *command])
        assert killed.returncode == -signal.SIGKILL
    shutil.copytree(name, destination)
    finished = {row["id"] for row in read_rows(name)}
    status, printed = run_command(*command)
    assert status == 0, printed
    added = [row for row in read_rows(name) if row["id"] not in finished]
    assert added and not any(row["error"] for row in added), added
    return {"command": shlex.join(arguments), "missing_rows": [*map(without_answer, added)]}


def without_answer(row):
    """The id, the input's columns and the prompt's length. A later release may fix an answer."""
    names = list(row)
    return {name: row[name] for name in [*names[: names.index("generated_text")], "prompt_tokens"]}


def write_inputs(folder):
    (folder / "images/more").mkdir(parents=True)
    paths = ["images/a.png", "images/b.png", "images/c.png", "images/more/d.png"]
    for path, content in zip(paths, IMAGES.values(), strict=True):
        (folder / path).write_bytes(content)
    (folder / "schema.json").write_text(json.dumps(SCHEMA) + "\n")
    (folder / "template.jinja").write_text(TEMPLATE)
    write_manifests(folder, paths)
    write_parquet(folder, paths)
    write_shards(folder / "shards")


def write_manifests(folder, paths):
    # Its second row fails, and its column `error` has a name that the job needs.
    (folder / "questions.csv").write_text(
        "ID,Image Path,Question,error\n"
        f'007,{paths[0]},"What, if anything?",none\n'
        "008,images/absent.png,Who?,\n"
        f"009,{paths[2]},Where?,some\n"
        f"010,{paths[3]},When?,\n"
    )
    (folder / "pairs.tsv").write_text(
        "shop\titem\tfront\tback\tquestion\n"
        f"café\t1\t{paths[0]}\t{paths[1]}\tThe same?\n"
        f"café\t2\t{paths[1]}\t\tWhat?\n"
        f"bar\t1\t{paths[2]}\t{paths[0]}\tWhich is older?\n",
        encoding="cp1252",
    )
    rows = [
        {"image": [paths[0], paths[1]], "prompt": "The same?", "year": 2020, "tags": ["a"]},
        {"image": [paths[1]], "prompt": "What?", "year": None, "tags": [], "score": 0.5},
        {"image": [paths[2], paths[3]], "prompt": "Which?", "year": 2022, "more": {"new": True}},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_parquet(folder, paths):
    images = [{"bytes": content, "path": f"{name}.png"} for name, content in IMAGES.items()]
    pq.write_table(pa.table({"image": images, "label": [3, 1, 4, 1]}), folder / "bytes.parquet")
    columns = {
        "id": [10, 20, 30, 40],
        "path": paths,
        "day": [datetime.date(2020, 1, day) for day in (1, 2, 3, 4)],
        "size": pa.array(SIZES.values(), pa.list_(pa.int16())),
    }
    pq.write_table(pa.table(columns), folder / "paths.parquet")


def write_shards(folder):
    folder.mkdir()
    for file, names in {"000.tar.gz": "abc", "001.tar.gz": "d"}.items():
        with tarfile.open(folder / file, "w:gz") as shard:
            for name in names:
                for ending, content in {"png": IMAGES[name], "txt": name.encode()}.items():
                    member = tarfile.TarInfo(f"{name}.{ending}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
