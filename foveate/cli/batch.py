"""`foveate batch`"""

import json
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from foveate.cli import batch_flags as flags
from foveate.cli.batch_display import TerminalProgress, print_estimate, print_summary
from foveate.cli.batch_flags import flag
from foveate.cli.flags import Values, with_option_flags
from foveate.workers.config.options import EngineOptions


@with_option_flags
def batch(
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="Folders, globs, manifests, data sets or tar shards; also in s3:// or gs://."
        ),
    ],
    output: Annotated[
        str, typer.Argument(help="A folder for Parquet files, or a .jsonl or .csv file.")
    ],
    *,
    prompt: Annotated[
        str | None, flag("Rows", "The question. With a table, {column} is the row's value.")
    ] = None,
    prompt_column: Annotated[
        str | None, flag("Rows", "Each row's own question or conversation.")
    ] = None,
    system_prompt: Annotated[str | None, flag("Rows", "A system message for every row.")] = None,
    image_column: Annotated[
        list[str] | None, flag("Rows", "The column of images. May be repeated.")
    ] = None,
    image_root: Annotated[
        str | None, flag("Rows", "Where relative paths start, if not at the manifest.")
    ] = None,
    id_column: Annotated[
        list[str] | None, flag("Rows", "The column of unique ids. May be repeated.")
    ] = None,
    number_rows: Annotated[
        bool, flag("Rows", "Take a row's file and number as its id.", "--number-rows")
    ] = False,
    encoding: Annotated[
        str | None, flag("Rows", "A manifest's encoding, if it is not UTF-8.")
    ] = None,
    limit: Annotated[int | None, flag("Rows", "Take only the first rows.")] = None,
    pages: flags.Pages = None,
    dpi: flags.Dpi = None,
    json_schema: Annotated[
        str | None, flag("Answers", "A JSON Schema or its file. Its properties become columns.")
    ] = None,
    choices: Annotated[
        str | None, flag("Answers", "Labels, as a,b,c. Each row gets one, with its probability.")
    ] = None,
    logprobs: Annotated[
        int | None, flag("Answers", "Keep each token's logprob, and this many top logprobs.")
    ] = None,
    overwrite: flags.Overwrite = False,
    retry_errors: flags.RetryErrors = False,
    max_error_rate: flags.MaxErrorRate = None,
    outage_timeout: flags.OutageTimeout = flags.OUTAGE_SECONDS,
    dry_run: Annotated[
        bool, flag("Job", "Only count tokens and find the rows that will fail.", "--dry-run")
    ] = False,
    address: flags.Address = None,
    replicas: flags.Replicas = "1",
    preprocessors: flags.Preprocessors = "0",
    batch_size: flags.BatchSize = None,
    engine: Values,
    sampling: Values,
) -> None:
    """Answer a question about each image or row. Run it again to resume."""
    from foveate.cluster.batch.export.table import output_locations
    from foveate.cluster.batch.job import BatchJob
    from foveate.cluster.batch.sources.options import InputOptions
    from foveate.cluster.batch.spec import JobSpec
    from foveate.cluster.data.pools import ScalingConfig
    from foveate.cluster.data.stages import AnswerOptions
    from foveate.deploy.protocol.batch_file import parse_request

    scale = ScalingConfig.parse(replicas, preprocessors, batch_size)
    options = EngineOptions.parse(engine)
    folder, file = output_locations(output)
    spec = JobSpec(
        input=InputOptions(
            inputs=inputs,
            prompt=prompt,
            prompt_column=prompt_column,
            system_prompt=system_prompt,
            image_columns=image_column or (),
            image_root=image_root,
            id_columns=id_column or (),
            number_rows=number_rows,
            encoding=encoding,
            limit=limit,
            pages=pages,
            dpi=dpi,
            parse_openai_request=partial(
                parse_request, options.model, adapters=options.lora_modules or ()
            ),
        ),
        output=folder,
        export_to=file,
        options=options,
        answers=AnswerOptions(
            sampling_params=sampling | ({} if logprobs is None else {"logprobs": logprobs}),
            json_schema=None if json_schema is None else _read_schema(json_schema),
            choices=None if choices is None else [choice.strip() for choice in choices.split(",")],
            outage_timeout=outage_timeout,
            has_engine_seed=True,  # every sampled row has its own
        ),
        overwrite=overwrite,
        retry_errors=retry_errors,
        max_error_rate=max_error_rate,
    )
    spec.answers.warn_about_sampling()
    if dry_run:
        print_estimate(spec)
        return
    with closing(TerminalProgress()) as progress, BatchJob(spec, scale, address, progress) as job:
        job.run()
        progress.close()
        print_summary(job, output)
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
