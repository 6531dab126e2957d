"""`foveate convert`"""

from contextlib import closing
from dataclasses import replace
from typing import Annotated

import typer

from foveate.cli import batch_flags as flags
from foveate.cli.batch_display import TerminalProgress, print_summary
from foveate.cli.flags import Values, with_option_flags
from foveate.cluster.terminal import one_line
from foveate.workers.config.options import EngineOptions

_DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"


@with_option_flags
def convert(
    inputs: Annotated[
        list[str],
        typer.Argument(help="PDFs, TIFFs and images, or folders of them; also in s3:// or gs://."),
    ],
    output: Annotated[str, typer.Argument(help="A folder for the Markdown files.")],
    *,
    model: Annotated[
        str, typer.Option(help="A model that writes DocTags or Markdown.")
    ] = _DOCUMENT_MODEL,
    prompt: Annotated[
        str | None, flags.flag("Rows", "What to ask for each page, if not the model's usual.")
    ] = None,
    pages: flags.Pages = None,
    dpi: flags.Dpi = None,
    overwrite: flags.Overwrite = False,
    retry_errors: flags.RetryErrors = False,
    max_error_rate: flags.MaxErrorRate = None,
    outage_timeout: flags.OutageTimeout = flags.OUTAGE_SECONDS,
    address: flags.Address = None,
    replicas: flags.Replicas = "1",
    preprocessors: flags.Preprocessors = "0",
    batch_size: flags.BatchSize = None,
    engine: Values,
    sampling: Values,
) -> None:
    """Turn each document into one Markdown file. Run it again to resume."""
    from foveate.cluster.batch.export import documents, markdown
    from foveate.cluster.batch.job import BatchJob
    from foveate.cluster.batch.sources.options import InputOptions
    from foveate.cluster.batch.spec import JobSpec
    from foveate.cluster.data.pools import ScalingConfig
    from foveate.cluster.data.stages import AnswerOptions
    from foveate.cluster.storage import Location
    from foveate.models.files import resolve_files

    scale = ScalingConfig.parse(replicas, preprocessors, batch_size)
    options = EngineOptions.parse({"model": model, **engine})
    folder = Location.parse(output)
    job_folder = documents.pages_folder(folder)
    model_folder = resolve_files(replace(options.file_request, weights=False)).folder
    markdown.check_converter(model_folder)
    spec = JobSpec(
        input=InputOptions(
            inputs=inputs,
            prompt=markdown.default_prompt(model_folder) if prompt is None else prompt,
            pages=pages,
            dpi=dpi,
            has_pages=True,
            prefers_documents=True,
        ),
        output=job_folder,
        options=options,
        answers=AnswerOptions(
            sampling_params={"repetition_detection": True} | sampling,
            outage_timeout=outage_timeout,
            has_engine_seed=True,
        ),
        overwrite=overwrite,
        retry_errors=retry_errors,
        max_error_rate=max_error_rate,
    )
    with closing(TerminalProgress()) as progress, BatchJob(spec, scale, address, progress) as job:
        job.run()
        progress.phase("Writing Markdown")
        count = documents.write_documents(job.tasks, job_folder, folder)
        print_summary(job, f"{output.rstrip('/')}/{documents.PAGES_FOLDER}")
    print(f"Wrote {count:,} Markdown files to {one_line(output)}.")
    if verdict := job.verdict():
        raise ValueError(verdict)
