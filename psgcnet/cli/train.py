"""psgcnet train"""

import inspect
import logging
import os
import shlex
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from psgcnet.cli.dataset_options import (
    DataArgument,
    FoldOption,
    FormatOption,
    FrameStepOption,
    IncludeUnreviewedOption,
    LabelOption,
    UnlabelledOption,
    format_dataset_arguments,
    log_dataset_summary,
)
from psgcnet.console import show_progress
from psgcnet.train.recipes import get_recipe
from psgcnet.train.settings import Settings

logger = logging.getLogger(__name__)


def train(
    data: DataArgument,
    out: Annotated[Path, typer.Option(help="The run's directory.")] = Path("runs/first"),
    recipe: Annotated[
        str, typer.Option(help="A paper's settings, such as psgcnet-carpk.")
    ] = "default",
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of settings, which options override.")
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also log the metrics in OUT/tensorboard.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Resume the run in --out.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that run.")] = False,
    format: FormatOption = None,
    label: LabelOption = None,
    unlabelled: UnlabelledOption = None,
    fold: FoldOption = None,
    frame_step: FrameStepOption = None,
    include_unreviewed: IncludeUnreviewedOption = False,
    **options: Any,
) -> None:
    """Train a counter on labeled images.

    Example: psgcnet train photos --out runs/cars --minutes 20
    """
    from psgcnet.data.dataset import read_dataset
    from psgcnet.train.config_file import read_config

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages; torch reads it on import
    is_main_process = os.environ.get("RANK", "0") == "0"
    overrides = {name: value for name, value in options.items() if value is not None}
    configured = read_config(config) if config else {}
    settings = Settings(**get_recipe(recipe) | configured | overrides)
    dataset = read_dataset(
        data,
        format,
        label or (),
        unlabelled,
        fold,
        frame_step=frame_step,
        include_unreviewed=include_unreviewed,
    )
    dataset.raise_for_errors(for_training=True)
    if is_main_process:
        log_dataset_summary(dataset)

    from psgcnet.train import loop

    try:
        with show_progress("Training") as on_progress:
            metadata = loop.train(
                dataset,
                out,
                settings,
                resume=resume,
                overwrite=overwrite,
                tensorboard=tensorboard,
                on_progress=on_progress,
            )
    except KeyboardInterrupt:
        if (out / "last.pth").exists():
            logger.info("Interrupted. Add --resume to continue.")
        else:
            logger.info("Interrupted before the first checkpoint.")
        raise typer.Exit(130) from None
    if is_main_process:
        summary = f"{out / 'best.pth'}: step {metadata.training['steps']}"
        if metadata.validation:
            summary += f", validation MAE {metadata.validation['mae']:.2f}"
        print(summary)
        arguments = ["psgcnet", "eval", str(out / "best.pth"), str(data)]
        arguments += format_dataset_arguments(format, unlabelled, frame_step)
        if fold:
            arguments += ["--fold", str(fold)]
        logger.info("Next: %s", shlex.join(arguments))


def _create_option(setting: Field) -> inspect.Parameter:
    """The option defaults to None, so that a recipe's value applies unless it is given."""
    help_text = setting.metadata["help"]
    if setting.default is not None:
        help_text += f"  [default: {setting.default}]"
    option = typer.Option(help=help_text, metavar="|".join(setting.metadata["choices"]) or None)
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[setting.type | None, option],  # type: ignore[operator]
    )


# Typer reads the options from the signature, in which the fields of Settings replace **options.
_explicit_parameters = list(inspect.signature(train).parameters.values())[:-1]
train.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*_explicit_parameters, *map(_create_option, fields(Settings))]
)
train.__annotations__ = {}
