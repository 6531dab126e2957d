"""`foveate report`"""

from functools import partial
from typing import Annotated

import typer

from foveate.cluster.terminal import one_line


def report(
    folder: Annotated[str, typer.Argument(help="The output folder of `foveate batch`.")],
    output: Annotated[
        str | None, typer.Option(help="The page to write.", show_default="FOLDER/_report.html")
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, help="The most answers to show, and errors of each cause.")
    ] = 200,
) -> None:
    """Write one HTML page of a batch job's thumbnails, answers and errors."""
    from foveate.cluster.batch.export.report import render
    from foveate.cluster.batch.export.table import output_locations
    from foveate.cluster.batch.output.folder import REPORT
    from foveate.cluster.storage import Location
    from foveate.deploy.protocol.batch_file import parse_request

    answers, _ = output_locations(folder)
    page = Location.parse(output) if output else answers / REPORT
    if page.parent == answers and not page.name.startswith(("_", ".")):
        raise ValueError(f"Parquet readers would fail on {page}: start its name with _.")
    page.write(render(answers, limit, partial(parse_request, "")).encode(errors="backslashreplace"))
    print(f"Wrote {one_line(page)}.")
