"""`foveate batch`"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foveate.cli.flags import Values, with_option_flags
from foveate.cluster.terminal import MAX_NAME_LENGTH, one_line
from foveate.workers.config.options import EngineOptions

if TYPE_CHECKING:
    from foveate.cluster.batch.job import BatchJob
    from foveate.cluster.batch.spec import JobSpec

_LOG_INTERVAL_SECONDS = 30  # between progress lines, where there is no terminal


def _flag(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


@with_option_flags
def batch(
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="Folders, globs, manifests, Parquet files or tar shards; also in s3:// or gs://."
        ),
    ],
    output: Annotated[str, typer.Argument(help="A folder for the Parquet files.")],
    *,
    prompt: Annotated[
        str | None, _flag("Rows", "The question. With a table, {column} is the row's value.")
    ] = None,
    prompt_column: Annotated[str | None, _flag("Rows", "Each row's own question.")] = None,
    system_prompt: Annotated[str | None, _flag("Rows", "A system message for every row.")] = None,
    image_column: Annotated[
        list[str] | None, _flag("Rows", "The column of images. May be repeated.")
    ] = None,
    id_column: Annotated[
        list[str] | None, _flag("Rows", "The column of unique ids. May be repeated.")
    ] = None,
    encoding: Annotated[
        str | None, _flag("Rows", "A manifest's encoding, if it is not UTF-8.")
    ] = None,
    limit: Annotated[int | None, _flag("Rows", "Take only the first rows.")] = None,
    json_schema: Annotated[
        str | None, _flag("Answers", "A JSON Schema or its file. Its properties become columns.")
    ] = None,
    choices: Annotated[
        str | None, _flag("Answers", "Labels, as a,b,c. Each row gets one, with its probability.")
    ] = None,
    overwrite: Annotated[
        bool, _flag("Job", "Replace an earlier job's answers.", "--overwrite")
    ] = False,
    retry_errors: Annotated[
        bool, _flag("Job", "Redo the rows that have an error.", "--retry-errors")
    ] = False,
    max_error_rate: Annotated[
        float | None, _flag("Job", "Exit with 1 if more than this share, 0 to 1, has an error.")
    ] = None,
    dry_run: Annotated[
        bool, _flag("Job", "Only count tokens and find the rows that will fail.", "--dry-run")
    ] = False,
    address: Annotated[
        str | None, _flag("Scale", "A Ray cluster, or `auto`. By default, this machine.")
    ] = None,
    replicas: Annotated[str, _flag("Scale", "Copies of the model, or a range such as 1:8.")] = "1",
    preprocessors: Annotated[
        str, _flag("Scale", "Actors on CPU nodes that fetch, decode and tile, or a range.")
    ] = "0",
    batch_size: Annotated[int | None, _flag("Scale", "Rows in one batch.")] = None,
    engine: Values,
    sampling: Values,
) -> None:
    """Answer a question about each image or row, into Parquet. Run it again to resume."""
    from foveate.cluster.batch.inputs import InputOptions
    from foveate.cluster.batch.job import BatchJob
    from foveate.cluster.batch.spec import JobSpec
    from foveate.cluster.data.pools import ScalingConfig
    from foveate.cluster.storage import Location

    scale = ScalingConfig.parse(replicas, preprocessors, batch_size)
    spec = JobSpec(
        input=InputOptions(
            inputs=inputs,
            prompt=prompt,
            prompt_column=prompt_column,
            image_columns=image_column or (),
            id_columns=id_column or (),
            encoding=encoding,
            limit=limit,
        ),
        output=Location.parse(output),
        options=EngineOptions.parse(engine),
        sampling=sampling,
        system_prompt=system_prompt,
        json_schema=None if json_schema is None else _read_schema(json_schema),
        choices=None if choices is None else [choice.strip() for choice in choices.split(",")],
        overwrite=overwrite,
        retry_errors=retry_errors,
        max_error_rate=max_error_rate,
    )
    if dry_run:
        _print_estimate(spec)
        return
    with BatchJob(spec, scale, address) as job:
        _run(job)
    _print_summary(job, output)
    if verdict := job.verdict():
        raise ValueError(verdict)


def _read_schema(given: str) -> dict[str, Any]:
    try:
        is_text = given.lstrip().startswith("{")
        schema = json.loads(given if is_text else Path(given).expanduser().read_bytes())
        return dict(schema.items())
    except (OSError, ValueError, AttributeError) as error:
        raise ValueError(
            f"--json-schema must be a JSON object, or the path of a file with one ({error})."
        ) from None


def _progress_bar(**options: Any) -> Any:
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return tqdm(unit="row", smoothing=0, miniters=1, mininterval=interval, **options)


def _run(job: "BatchJob") -> None:
    if not job.unanswered:
        return
    finished = job.input_rows - job.unanswered
    resuming = f" {finished:,} are finished already." if finished else ""
    print(f"Starting the model for {job.unanswered:,} rows.{resuming}", file=sys.stderr)
    bar = None

    def advance(rows: int) -> None:
        nonlocal bar
        if bar is None:  # created late, so that the model's startup does not lower the rate
            bar = _progress_bar(desc="Rows", total=job.input_rows, initial=finished + rows)
        else:
            bar.update(rows)

    try:
        job.run(advance)
    finally:
        if bar is not None:
            bar.close()


def _print_summary(job: "BatchJob", output: str) -> None:
    summary = job.summary
    in_all = f" It holds {summary.rows:,} in all." if summary.rows != job.written else ""
    print(f"Wrote {job.written:,} rows to {one_line(output)}.{in_all}")
    print(f"Tokens: {summary.prompt_tokens:,} in prompts, {summary.generated_tokens:,} generated.")
    if summary.errors:
        print(f"Rows with an error: {summary.errors:,}. --retry-errors redoes them.")
        print(*summary.error_lines(), sep="\n")
    _print_counts(
        {
            "Answers cut off by max_tokens or the context's end": summary.truncated,
            "Rows with fewer tiles, to fit the context": summary.reduced,
            "Files skipped for having no image extension": job.skipped_files,
        }
    )


def _print_estimate(spec: "JobSpec") -> None:
    from foveate.cluster.batch.dry_run import estimate

    with _progress_bar(desc="Headers", leave=False, delay=2) as bar:
        found = estimate(spec, bar.update)
    print(f"Rows to answer: {found.rows:,}.")
    if found.fitting:
        print(
            f"Prompt tokens: {found.prompt_tokens:,} in all, "
            f"{found.prompt_tokens / found.fitting:,.0f} on average, {found.longest:,} at most."
        )
    for title, refusals in (
        (f"Rows that will not fit max_model_len={found.max_model_len}", found.too_long),
        ("Rows that cannot be read", found.unreadable),
    ):
        print(f"{title}: {refusals.count:,}.")
        for row_id, reason in refusals.first:
            print(f"  {one_line(row_id, MAX_NAME_LENGTH)}: {one_line(reason)}")
    _print_counts(
        {
            "Rows that will get fewer tiles, to fit the context": found.reduced,
            "Rows that are finished already": found.finished,
            "Files skipped for having no image extension": found.skipped_files,
        }
    )


def _print_counts(counts: dict[str, int]) -> None:
    for title, count in counts.items():
        if count:
            print(f"{title}: {count:,}.")
