"""The dataset options that several commands share, and the log messages about a dataset."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from psgcnet.data.dataset import Dataset

DataArgument = Annotated[
    Path, typer.Argument(metavar="DATA", help="A dataset directory, or a label file.")
]
FormatOption = Annotated[
    str | None, typer.Option(help="The label format to read, if the dataset has several.")
]
LabelOption = Annotated[
    list[str] | None,
    typer.Option(help="A class to count, or a group such as car=car+van. Repeat it for more."),
]
UnlabelledOption = Annotated[
    str | None,
    typer.Option(help="For images without labels: 'empty' (they have no objects) or 'skip'."),
]
FoldOption = Annotated[
    int | None,
    typer.Option(help="The test fold (1 to 5) of 5-fold cross-validation, as for UCF_CC_50."),
]
FrameStepOption = Annotated[
    int | None,
    typer.Option(help="For videos whose images are every Nth labeled frame, renumbered: N."),
]
IncludeUnreviewedOption = Annotated[
    bool,
    typer.Option(
        "--include-unreviewed", help="Also read psgcnet's predictions that nobody has changed."
    ),
]

_MAX_LOGGED_PROBLEMS = 10
_LOG_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR}

logger = logging.getLogger(__name__)


def log_dataset_summary(dataset: "Dataset") -> None:
    """Log the classes, if there are several, what is left out, and the first problems."""
    if len(dataset.classes) > 1:
        logger.info(
            "Classes: %s. Counting: %s. Choose with --label.",
            ", ".join(f"{name} ({count})" for name, count in dataset.classes.items()),
            ", ".join(dataset.class_groups),
        )
    if omissions := dataset.list_omissions():
        logger.info(
            "Left out, of %s images and %s points:",
            f"{dataset.found_image_count:,}",
            f"{dataset.found_point_count:,}",
        )
        for omission in omissions:
            logger.info("  %s", omission)
    for problem in dataset.problems[:_MAX_LOGGED_PROBLEMS]:
        logger.log(_LOG_LEVELS[problem.severity], "%s", problem)
    omitted_count = len(dataset.problems) - _MAX_LOGGED_PROBLEMS
    if omitted_count > 0:
        logger.info("'psgcnet check' lists %d more.", omitted_count)


def format_dataset_arguments(
    format: str | None, unlabelled: str | None, frame_step: int | None
) -> list[str]:
    """Return the arguments with which the next command reads the same dataset."""
    options = {"--format": format, "--unlabelled": unlabelled, "--frame-step": frame_step}
    return [str(item) for option, value in options.items() if value for item in (option, value)]
