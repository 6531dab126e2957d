"""`foveate batch`"""

from pathlib import Path
from typing import Annotated

import typer

from foveate.cli.flags import Values, with_shared_flags


@with_shared_flags
def batch(
    folder: Annotated[Path, typer.Argument(help="The images, in and below this folder.")],
    output: Annotated[Path, typer.Argument(help="A folder for the Parquet files.")],
    *,
    prompt: Annotated[str, typer.Option(help="The question to ask about each image.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier job's answers.")
    ] = False,
    engine: Values,
    sampling: Values,
) -> None:
    """Answer one question about each image in a folder, into Parquet."""
    from tqdm import tqdm

    from foveate.cluster.batch import BatchJob
    from foveate.workers.options import EngineOptions

    job = BatchJob(folder, output, prompt, EngineOptions.parse(engine), sampling, overwrite)
    with tqdm(desc="Images", total=job.summary.images, unit="image", smoothing=0) as bar:
        summary = job.run(lambda summary: bar.update(summary.rows - bar.n))
    print(f"Wrote {summary.rows} rows to {output}.")
    if summary.errors:
        print(f"Rows with an error: {summary.errors}. The first: {summary.first_error}")
    if summary.truncated:
        print(f"Answers cut off by max_tokens or the context's end: {summary.truncated}.")
    if summary.skipped_files:
        print(f"Files skipped for having no image extension: {summary.skipped_files}.")
