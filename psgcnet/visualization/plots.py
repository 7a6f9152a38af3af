"""Matplotlib plots. Matplotlib is imported on first use, because it loads slowly."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from psgcnet.atomic import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TRAINING_PANELS = {
    "Loss": ("loss",),
    "Count per crop": ("predicted", "true"),
    "Validation error": ("val_mae", "val_bias"),
}
_MAX_MARKED_POINTS = 20


def plot_training_curves(path: Path, rows: Sequence[Mapping[str, float]]) -> None:
    """Plot the rows of metrics.csv against `step`. A row may lack any other column."""
    with _write_figure(path, (12, 3.5)) as figure:
        panels = figure.subplots(1, len(_TRAINING_PANELS))
        for axes, (title, columns) in zip(panels, _TRAINING_PANELS.items(), strict=True):
            for column in columns:
                steps = [row["step"] for row in rows if column in row]
                values = [row[column] for row in rows if column in row]
                style = "o-" if len(values) < _MAX_MARKED_POINTS else "-"
                axes.plot(steps, values, style, label=column)
            axes.set(title=title, xlabel="step")
            axes.legend()


def plot_counts_over_time(
    path: Path, seconds: Sequence[float], counts: Mapping[str, Sequence[float]]
) -> None:
    """`counts` has a series for each class."""
    with _write_figure(path, (9, 3.5)) as figure:
        axes = figure.subplots()
        lines = [axes.plot(seconds, series)[0] for series in counts.values()]
        if len(lines) > 1:
            axes.legend(lines, [name.replace("$", r"\$") for name in counts])
        axes.set(xlabel="seconds", ylabel="count", ylim=0)


def plot_predicted_against_true(
    path: Path, predicted: Sequence[float], true: Sequence[float]
) -> None:
    with _write_figure(path, (5, 5)) as figure:
        axes = figure.subplots()
        axes.axline((0, 0), slope=1, color="gray", linewidth=1)
        axes.scatter(true, predicted, s=12)
        axes.set(xlabel="true count", ylabel="predicted count")


def encode_window_map(
    vertices: NDArray[np.float64],
    counts: NDArray[np.float64],
    sample_count: int,
    *,
    is_georeferenced: bool,
) -> bytes:
    """Return a PNG of (N, 4, 2) windows, colored by `counts`, with the first ones outlined."""
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6.5), layout="constrained")
    axes = figure.subplots()
    windows = PolyCollection(list(vertices), array=counts, cmap="viridis", antialiased=False)
    axes.add_collection(windows)
    axes.add_collection(
        PolyCollection(list(vertices[:sample_count]), facecolor="none", edgecolor="red")
    )
    axes.autoscale_view()
    if is_georeferenced:
        aspect = 1 / np.cos(np.radians(vertices[..., 1].mean()))
        axes.set(xlabel="longitude", ylabel="latitude", aspect=aspect)
        axes.ticklabel_format(useOffset=False)
        axes.locator_params(nbins=5)
    else:
        axes.set(aspect=1, xticks=[], yticks=[])
    figure.colorbar(windows, label="the model's count per window; samples are outlined in red")
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


@contextmanager
def _write_figure(path: Path, size_inches: tuple[float, float]) -> Iterator["Figure"]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=size_inches, layout="constrained")
    yield figure
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path)
