"""The files of a training run: its checkpoints, metrics, curves and settings."""

import csv
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from psgcnet.errors import (
    InputError,
    MissingFileError,
    OutputExistsError,
    ParameterError,
    PsgcnetError,
)
from psgcnet.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from psgcnet.output_directory import (
    RECORD_DIRECTORY_NAME,
    Origin,
    lock_directory,
    remove_output,
    require_replaceable,
    write_output,
)
from psgcnet.train.config_file import format_config
from psgcnet.train.settings import Settings
from psgcnet.visualization.plots import plot_training_curves

BEST_CHECKPOINT, LAST_CHECKPOINT = "best.pth", "last.pth"

_ORIGIN = Origin("psgcnet train")
_METRICS, _CURVES, _CONFIG = "metrics.csv", "curves.png", "settings.toml"
_NAMES = (LAST_CHECKPOINT, BEST_CHECKPOINT, _CURVES, _METRICS, _CONFIG)
# This file exists from the start of a run with `overwrite` until its first checkpoint.
_OVERWRITE_MARKER = Path(RECORD_DIRECTORY_NAME, "overwriting")
_COLUMNS = ("step", "minutes", "learning_rate", "loss", "predicted", "true", "val_mae", "val_bias")
_RESUME_OVERRIDABLE_SETTINGS = ("device", "precision", "loss_backend", "compile")
_PATH_SETTINGS = ("weights", "init", "teacher")

type MetricsRow = dict[str, float]

logger = logging.getLogger(__name__)


@contextmanager
def lock_run_directory(directory: Path, *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Lock the directory, and raise if training would overwrite a user's file or another run.

    With `overwrite`, the earlier run stays until the new one saves its first checkpoint.
    """
    with lock_directory(directory):
        for name in _NAMES:
            if name != _CONFIG or not resume:
                require_replaceable(directory / name, _ORIGIN.source)
        has_run = (directory / BEST_CHECKPOINT).exists() or (directory / LAST_CHECKPOINT).exists()
        if has_run and not (resume or overwrite):
            remedy = "use another `out`, `resume=True` or `overwrite=True`"
            raise OutputExistsError("already contains a run", remedy, path=directory)
        if resume or not has_run or is_being_overwritten(directory):
            yield
            return

        (directory / _OVERWRITE_MARKER).touch()
        try:
            yield
        except PsgcnetError:  # such as an invalid setting, after which nobody expects to resume
            (directory / _OVERWRITE_MARKER).unlink(missing_ok=True)
            raise


def is_being_overwritten(directory: Path) -> bool:
    return (directory / _OVERWRITE_MARKER).exists()


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """The first checkpoint of a run with `overwrite` deletes all files of the earlier run."""
    directory = path.parent
    with write_output(path, _ORIGIN) as temporary_path:
        save_checkpoint(temporary_path, checkpoint)
        if is_being_overwritten(directory):
            for name in _NAMES:
                remove_output(directory / name, _ORIGIN.source)
            (directory / _OVERWRITE_MARKER).unlink()


def serialize_settings(settings: Settings) -> dict[str, object]:
    """Checkpoints get shared, so they store file names and no paths."""
    stored = asdict(settings)
    for name in _PATH_SETTINGS:
        if stored[name]:
            stored[name] = Path(stored[name]).name
    return stored


def load_interrupted_run(
    directory: Path, fingerprint: str, requested: Settings
) -> tuple[Checkpoint, Settings]:
    """Return last.pth and its settings, after checking that they agree with `requested`."""
    path = directory / LAST_CHECKPOINT
    if not path.exists():
        raise MissingFileError("no run to resume", "check `out`, or omit `resume`", path=path)
    if is_being_overwritten(directory):
        raise InputError(
            "belongs to an earlier run: its replacement stopped before the first checkpoint",
            f"start again with `overwrite=True`, or delete {directory / _OVERWRITE_MARKER} to "
            "resume the earlier run",
            path=path,
        )
    checkpoint = load_checkpoint(path)
    remedy = "fine-tune it with `init`"
    if not checkpoint.training_state:
        raise InputError("has no training state", remedy, path=path)
    if checkpoint.metadata.training["data"] != fingerprint:
        raise InputError("was trained on other data or classes", remedy, path=path)

    # Format version 1 always merged the classes.
    stored = asdict(Settings(merge_classes=True)) | checkpoint.metadata.training["settings"]
    if serialize_settings(requested)["teacher"] != stored["teacher"]:
        cause = f"was started with `teacher` {stored['teacher']}, not {requested.teacher}"
        raise ParameterError(cause, "repeat that setting", path=path)
    for name, value in asdict(requested).items():
        is_fixed = name not in _RESUME_OVERRIDABLE_SETTINGS + _PATH_SETTINGS
        if is_fixed and value not in (getattr(Settings, name), stored[name]):
            cause = f"was started with `{name}` {stored[name]}, not {value}"
            raise ParameterError(cause, f"omit that setting, or {remedy}", path=path)
    overrides = {
        name: getattr(requested, name) for name in (*_RESUME_OVERRIDABLE_SETTINGS, "teacher")
    }
    return checkpoint, Settings(**stored | overrides)


def write_config(directory: Path, settings: Settings) -> None:
    """Write settings.toml, unless the run has one."""
    if not (directory / _CONFIG).exists():
        with write_output(directory / _CONFIG, _ORIGIN) as path:
            path.write_text(format_config(settings), encoding="utf-8", errors="replace")


def write_metrics(directory: Path, rows: list[MetricsRow], *, plot: bool) -> None:
    """Write metrics.csv, and with `plot` also curves.png. An edit to them does not end the run."""
    try:
        if plot:
            with write_output(directory / _CURVES, _ORIGIN) as path:
                plot_training_curves(path, rows)
        with (
            write_output(directory / _METRICS, _ORIGIN) as path,
            path.open("w", newline="") as file,
        ):
            writer = csv.DictWriter(file, _COLUMNS)
            writer.writeheader()
            writer.writerows({name: f"{value:.7g}" for name, value in row.items()} for row in rows)
    except OutputExistsError as error:
        logger.warning("%s: not updated, because it %s", error.path, error.cause)
