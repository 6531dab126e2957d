"""`foveate download`"""

from dataclasses import replace
from typing import Annotated

import typer

from foveate.cli.flags import Values, with_option_flags
from foveate.workers.config.options import EngineOptions


@with_option_flags
def download(model: Annotated[str, typer.Argument(help="A hub id.")], *, source: Values) -> None:
    """Fetch a model's weights and code ahead of time, and print its folder.

    With --trust-remote-code, also check that the packages which the code imports are installed.
    """
    from foveate.models.files import resolve_files

    request = EngineOptions.parse({"model": model, **source}).file_request
    files = resolve_files(replace(request, ahead_of_time=True))
    if not files.has_weights:
        raise ValueError(f"{files.folder} lacks its weights: copy the whole model.")
    print(files.adapter or files.folder)
