"""Command-line support: common options, logging to standard error, and one-line errors."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from psgcnet.errors import ParameterError, PsgcnetError
from psgcnet.urls import redact_credentials

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
PrecisionOption = Annotated[
    str | None,
    typer.Option(help="bf16 for ONNX on a CPU; fp32 or fp16 (the default) for a .pth on a GPU."),
]

_PARAMETER_PATTERN = re.compile(r'`([a-z_]+)(?:=("?)([^`]*?)\2)?`')
_OPTIONS_BY_PARAMETER = {"labels": "label"}

logger = logging.getLogger("psgcnet")


def render_options(message: str) -> str:
    """Rewrite `count_weight` as --count-weight, and `weights="random"` as --weights random."""

    def render(match: re.Match[str]) -> str:
        name, value = match[1], match[3]
        option = "--" + _OPTIONS_BY_PARAMETER.get(name, name).replace("_", "-")
        return option if value in (None, "True") else f"{option} {value}"

    return _PARAMETER_PATTERN.sub(render, message)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        message = render_options(redact_credentials(record.getMessage()))
        # sys.stderr is looked up for each record, because the progress bar replaces it.
        print(prefix + message, file=sys.stderr, flush=True)


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX,]\s*([1-9]\d{0,4})\s*", text)
    if not match:
        raise ParameterError(f"{text!r} is not a size", "give WIDTHxHEIGHT, such as 1920x1080")
    return int(match[1]), int(match[2])


def create_application(*commands: Callable[..., Any], help: str | None = None) -> typer.Typer:
    application = typer.Typer(
        help=help, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    for command in commands:
        application.command()(command)
    return application


def run_application(application: typer.Typer) -> None:
    """Run a command line. User errors print one line; bugs propagate with their traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _ConsoleHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        sys.exit(application(standalone_mode=False))
    except (PsgcnetError, OSError) as error:
        logger.error(" ".join(str(error).split()))
        sys.exit(1)
    except Exception as error:
        # Typer does not export the class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        logger.error("%s See --help.", " ".join(error.format_message().split()))
        sys.exit(2)
    finally:
        logger.removeHandler(handler)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[..., None]]:
    """Yield an on_progress(fraction, status="") callback. It draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda fraction, status="": None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(title, total=1)
        yield lambda fraction, status="": bar.update(
            task, completed=fraction, description=f"{title} {status}"
        )
