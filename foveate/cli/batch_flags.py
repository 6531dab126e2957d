"""The flags that `foveate batch` and `foveate convert` share."""

from typing import Annotated, Any

import typer

OUTAGE_SECONDS = 60


def flag(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


Pages = Annotated[str | None, flag("Rows", "The pages of each document, such as 1-3,7,10-.")]
Dpi = Annotated[float | None, flag("Rows", "A PDF's resolution. By default, the model's own.")]
Overwrite = Annotated[bool, flag("Job", "Replace an earlier job's answers.", "--overwrite")]
RetryErrors = Annotated[bool, flag("Job", "Redo the rows that have an error.", "--retry-errors")]
MaxErrorRate = Annotated[
    float | None, flag("Job", "Exit with 1 if more than this share, 0 to 1, has an error.")
]
OutageTimeout = Annotated[
    float, flag("Job", f"Seconds to wait for a host that is down; {OUTAGE_SECONDS} by default.")
]
Address = Annotated[
    str | None, flag("Scale", "A Ray cluster, or `auto`. By default, this machine.")
]
Replicas = Annotated[str, flag("Scale", "Copies of the model, or a range such as 1:8.")]
Preprocessors = Annotated[
    str, flag("Scale", "Actors on CPU nodes that fetch, decode and tile, or a range.")
]
BatchSize = Annotated[int | None, flag("Scale", "Rows in one batch.")]
