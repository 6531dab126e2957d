"""Runs batch jobs as processes, or builds their specs and reads their inputs without Ray."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from foveate.cluster.batch.inputs import InputOptions, Source
from foveate.cluster.batch.rows import with_images
from foveate.cluster.batch.spec import JobSpec
from foveate.cluster.data.columns import OUTPUT_SCHEMA
from foveate.cluster.storage import Location
from foveate.workers.config.options import EngineOptions

PROMPT = "What is this?"
_ABOUT_INPUT = ("prompt", "prompt_column", "image_columns", "id_columns", "encoding", "limit")


class Job(subprocess.Popen):
    def __init__(self, *arguments, prefix=(), **options):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [*prefix, sys.executable, "-m", "foveate", "batch", *map(str, arguments)]
        super().__init__(command, stdout=self._log, stderr=subprocess.STDOUT, **options)

    def output(self):
        self._log.seek(0)
        return self._log.read()

    def finish(self, status=0):
        with self:
            assert self.wait() == status, self.output()
            return self.output()

    def __exit__(self, *_):
        self.kill()
        self.wait()


def spec_of(model, inputs, output, options=None, **given):
    about_input = {"prompt": PROMPT} | {n: given.pop(n) for n in _ABOUT_INPUT if n in given}
    return JobSpec(
        input=InputOptions(inputs=[str(inputs)], **about_input),
        output=Location.parse(str(output)),
        options=EngineOptions.parse({"model": model, **(options or {})}),
        **given,
    )


def read_input(*inputs, **options):
    """Each row as the model would get it, and the columns that the output would keep."""
    given = InputOptions(inputs=[*map(str, inputs)], **{"prompt": PROMPT} | options)
    source = Source(given, Location("/absent"), OUTPUT_SCHEMA.names)
    sheets = list(source.sheets())
    rows = [row for sheet in sheets for row in with_images(sheet.rows, sheet.container)]
    return rows, pa.concat_tables([source.schema.empty_table(), *(s.kept for s in sheets)])


def write_manifest(path, header, rows):
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def column_by_id(folder, name, filesystem=None):
    """Reads one output column, keyed by id. Asserts that no id is repeated."""
    table = pq.read_table(str(folder), filesystem=filesystem)
    by_id = dict(zip(table["id"].to_pylist(), table[name].to_pylist(), strict=True))
    assert len(by_id) == len(table)
    return by_id
