"""The psgcnet command."""

from typing import Annotated

import typer

from psgcnet import __version__
from psgcnet.bench.fps import fps
from psgcnet.cli import survey
from psgcnet.cli.check import check
from psgcnet.cli.count import count
from psgcnet.cli.evaluate import eval
from psgcnet.cli.label import label
from psgcnet.cli.models import models
from psgcnet.cli.train import train
from psgcnet.console import create_application, run_application
from psgcnet.export.to_trt import export

_HELP = """Count objects in aerial, drone and crowd images.

Example: psgcnet count photo.jpg
"""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"psgcnet {__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Typer reads the options from this signature."""


def main() -> None:
    application = create_application(
        label, check, train, eval, count, models, export, fps, help=_HELP
    )
    surveys = create_application(survey.sample, survey.estimate, help=survey.HELP)
    application.add_typer(surveys, name="survey")
    application.callback(help=_HELP)(_parse_global_options)
    run_application(application)
