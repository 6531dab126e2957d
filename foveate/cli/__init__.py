"""The `foveate` command. Commands import torch and Ray only when they run, so help is quick."""

import io
import logging
import sys

import typer

from foveate.cli.ask import ask
from foveate.cli.batch import batch
from foveate.cli.convert import convert
from foveate.cli.doctor import doctor
from foveate.cli.download import download
from foveate.cli.export import export
from foveate.cli.plan import plan
from foveate.cli.report import report
from foveate.cli.serve import ServeCommand, serve
from foveate.cluster.terminal import one_line
from foveate.models.errors import ModelError

app = typer.Typer(
    help="Run images through a vision-language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (ask, batch, convert, report, export, serve, plan, download, doctor):
    app.command(cls=ServeCommand if command is serve else None)(command)


class _EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{record.levelname}: {one_line(record.message)}"


def _error_text(error: Exception) -> str:
    """A message is one line, and each note another. A model's error may quote several lines."""
    lines = str(error).split("\n") if isinstance(error, ModelError) else [str(error)]
    return "\n".join(map(one_line, [*lines, *getattr(error, "__notes__", ())]))


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logging.getLogger("foveate").addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack an answer's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (ValueError, OSError) as error:  # a user error, whose message says how to fix it
        sys.exit(f"Error: {_error_text(error)}")
