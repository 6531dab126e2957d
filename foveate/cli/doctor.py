"""`foveate doctor`"""

from typing import Annotated

import typer

from foveate.cli.flags import Values, with_shared_flags


@with_shared_flags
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
    from foveate.workers.config.options import EngineOptions

    if source and model is None:
        raise ValueError(f"--{next(iter(source)).replace('_', '-')} needs a model: name one.")
    options = None if model is None else EngineOptions.parse({"model": model, **source})
    place, problems = None, 0
    for finding in examine(options, address):
        if finding.place != place:
            print(place := finding.place)
        problems += finding.is_problem
        print(f"  {finding.topic:<9}{'PROBLEM: ' * finding.is_problem}{finding.text}", flush=True)
    print(f"Problems: {problems}." if problems else "No problems found.")
    raise typer.Exit(min(problems, 1))
