"""`foveate doctor`"""

from itertools import groupby
from typing import Annotated

import typer

from foveate.cli.flags import Values, flag_name, with_option_flags
from foveate.workers.config.options import EngineOptions


@with_option_flags
def doctor(
    model: Annotated[
        str | None, typer.Argument(help="Check that each node can resolve it.")
    ] = None,
    *,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster, or `auto`. By default, this machine.")
    ] = None,
    source: Values,
) -> None:
    """Show what this machine or cluster will use, and what is wrong with it."""
    from foveate.cluster.doctor import examine

    if source and model is None:
        raise ValueError(f"{flag_name(next(iter(source)))} needs a model: name one.")
    options = None if model is None else EngineOptions.parse({"model": model, **source})
    problems = 0
    for place, findings in groupby(examine(options, address), lambda finding: finding.place):
        print(place)
        for finding in findings:
            problems += finding.is_problem
            text = f"PROBLEM: {finding.text}" if finding.is_problem else finding.text
            print(f"  {finding.topic:<9}{text}", flush=True)
    print(f"Problems: {problems}." if problems else "No problems found.")
    raise typer.Exit(min(problems, 1))
