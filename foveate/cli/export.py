"""`foveate export`"""

from typing import Annotated

import typer

from foveate.cluster.terminal import one_line


def export(
    folder: Annotated[str, typer.Argument(help="The output folder of `foveate batch`.")],
    file: Annotated[str, typer.Argument(help="The .jsonl or .csv file to write or replace.")],
) -> None:
    """Write a batch job's rows as one JSON Lines or CSV file."""
    from foveate.cluster.batch.export import table
    from foveate.cluster.storage import Location

    rows = table.export(table.output_locations(folder)[0], Location.parse(file))
    print(f"Wrote {rows:,} rows to {one_line(file)}.")
