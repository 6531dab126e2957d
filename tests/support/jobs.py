"""Runs batch jobs as processes, or builds their specs and reads their inputs without Ray."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from foveate.cluster.batch.export.table import output_locations
from foveate.cluster.batch.job import BatchJob
from foveate.cluster.batch.pipeline import reads_of
from foveate.cluster.batch.sources.listing import Listing
from foveate.cluster.batch.sources.options import InputOptions
from foveate.cluster.batch.sources.source import Source
from foveate.cluster.batch.spec import JobSpec
from foveate.cluster.data.columns import OUTPUT_SCHEMA, append_columns
from foveate.cluster.data.inference import failed_output
from foveate.cluster.data.pools import ScalingConfig
from foveate.cluster.data.stages import AnswerOptions, Predict, take_requests
from foveate.deploy.protocol.batch_file import parse_request
from foveate.processors.errors import ErrorCode, RequestError
from foveate.workers.config.options import EngineOptions

PROMPT = "What is this?"
ONE_REPLICA = ScalingConfig.parse(1, 0, None)
GOOD = failed_output(RequestError()) | {"finish_reason": "stop", "error": None}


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


def input_options(inputs, **given):
    defaults = {"prompt": PROMPT, "parse_openai_request": partial(parse_request, "tiny")}
    return InputOptions(inputs=[*map(str, inputs)], **defaults | given)


def spec_of(model, inputs, output, options=None, sampling=None, **given):
    def take(kind):
        return {name: given.pop(name) for name in kind.__dataclass_fields__ if name in given}

    folder, file = output_locations(str(output))
    return JobSpec(
        input=input_options(inputs if isinstance(inputs, list) else [inputs], **take(InputOptions)),
        output=folder,
        export_to=file,
        options=EngineOptions.parse({"model": model, **(options or {})}),
        answers=AnswerOptions(sampling_params=sampling, **take(AnswerOptions)),
        **given,
    )


def open_source(*inputs, **options):
    given = input_options(inputs, **options)
    return Source(given, Listing(given, []), OUTPUT_SCHEMA.names)


def read_input(*inputs, **options):
    """Each row as the model would get it, and the columns that the output would keep."""
    source = open_source(*inputs, **options)
    reader = source.reader
    tables = [(unit, table) for unit in source.units() for table in reader.tables(unit)]
    rows = [row for unit, table in tables for row in reader.rows(unit, table)]
    kept = (table.select(reader.roles.schema.names) for _, table in tables)
    return rows, pa.concat_tables([reader.roles.schema.empty_table(), *kept])


def read_blocks(job):
    """What the job's read tasks would give, in this process."""
    return [table for read in reads_of(job.plan, lambda value: value) for table in read()]


def stand_in_blocks(job, output_for):
    """Stands in for the Ray Data pipeline. The rows come back in reverse, each in a block."""
    job.asked = []
    for block in reversed(read_blocks(job)):
        table, requests = take_requests(block, None)
        for number in reversed(range(len(table))):
            row_id = table["id"][number].as_py()
            job.asked.insert(0, row_id)
            answers = job.plan.answers.columns.table([output_for(row_id, requests[number])])
            yield [append_columns(table.slice(number, 1), answers)], 1


def run(spec, fails=lambda row_id: False, text="Yes"):
    """Runs a job without Ray or a model. `asked` on the returned job lists the ids that ran."""

    def output_for(row_id, request):
        if request.error or fails(row_id):
            error = request.error or RequestError("No reply", code=ErrorCode.DOWNLOAD_FAILED)
            return failed_output(error)
        return GOOD | {"generated_text": text}

    with BatchJob(spec, ONE_REPLICA) as job:
        job.asked = []
        job._blocks = partial(stand_in_blocks, job, output_for)
        job.run()
    return job


def run_in_process(spec):
    """Runs a job with its real read and predict stages, but without Ray."""
    with BatchJob(spec, ONE_REPLICA) as job:

        def blocks():
            predict = Predict(spec.options, job.plan.answers, None)
            predict._job = "a job, whose blocks keep their internal columns"
            for block in read_blocks(job):
                job.asked += block["id"].to_pylist()
                yield [predict(block)], len(block)

        job.asked = []
        job._blocks = blocks
        job.run()
    return job


def write_manifest(path, header, rows):
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def column_by_id(folder, name, filesystem=None):
    """Reads one output column, keyed by id. Asserts that no id is repeated."""
    table = pq.read_table(str(folder), filesystem=filesystem)
    by_id = dict(zip(table["id"].to_pylist(), table[name].to_pylist(), strict=True))
    assert len(by_id) == len(table)
    return by_id
