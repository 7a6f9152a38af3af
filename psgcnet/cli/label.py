"""psgcnet label"""

import logging
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

logger = logging.getLogger(__name__)


def label(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...", help="Images, directories, rasters and videos, or one survey."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="The directory of the labels.  [default: labels]")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Start from a checkpoint, or one of 'psgcnet models'.")
    ] = None,
    port: Annotated[int, typer.Option(help="On 127.0.0.1; by default a free one.")] = 0,
) -> None:
    """Label images in the browser, while a model learns to propose the points.

    Example: psgcnet label photos --out labels
    """
    from psgcnet.errors import MissingFileError
    from psgcnet.labeling.server import create_listener, create_server, open_session
    from psgcnet.labeling.session import MODEL_NAME

    for path in inputs:
        if not path.exists():
            raise MissingFileError("no such file or directory", "check the path", path=path)
    with create_listener(port) as listener, open_session(inputs, out, model) as session:
        url = "http://{}:{}/".format(*listener.getsockname())
        print(url, flush=True)
        logger.info("Open this address. Every click is saved; press Ctrl-C to stop.")
        if sys.stdout.isatty():
            typer.launch(url)
        with suppress(KeyboardInterrupt):
            create_server(session).run([listener])
        state = session.describe()

    directory = session.directory
    logger.info("%d windows are confirmed in %s.", state["confirmed_windows"], directory)
    if state["mode"] == "survey":
        logger.info("Next: %s", shlex.join(["psgcnet", "survey", "estimate", str(directory)]))
    elif (directory / MODEL_NAME).exists():
        arguments = [*map(str, inputs), "--model", str(directory / MODEL_NAME)]
        logger.info("Next: %s", shlex.join(["psgcnet", "count", *arguments]))
