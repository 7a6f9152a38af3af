"""The output files of an evaluation: a table, a scatter plot and overlays of the worst images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from psgcnet.count.evaluation import WORST_IMAGE_COUNT, ImageMetrics, Prediction
from psgcnet.count.matching import match_points
from psgcnet.count.writers import write_csv_rows
from psgcnet.output_directory import (
    Origin,
    lock_directory,
    remove_output,
    require_replaceable,
    write_output,
)
from psgcnet.visualization.drawing import draw_caption, draw_points, draw_preview, save_image
from psgcnet.visualization.plots import plot_predicted_against_true

_COLUMNS = ("picture", "true", "count", "error", "matched", "out_of_domain")
_ORIGIN = Origin("psgcnet eval")
_TABLE_NAME = "pictures.csv"
_PLOT_NAME = "counts.plot.png"
_OVERLAY_NAMES = [f"worst-{rank}.overlay.jpg" for rank in range(1, WORST_IMAGE_COUNT + 1)]
_NAMES = (*_OVERLAY_NAMES, _PLOT_NAME, _TABLE_NAME)  # the table identifies version 0.1's images


@contextmanager
def lock_review_directory(output_directory: Path) -> Iterator[None]:
    """Lock the directory, and raise if `write_review` would overwrite a user's file."""
    with lock_directory(output_directory):
        for name in _NAMES:
            require_replaceable(output_directory / name, _ORIGIN.source)
        yield


def write_review(metrics: Sequence[ImageMetrics], output_directory: Path) -> None:
    """Write pictures.csv, counts.plot.png and worst-N.overlay.jpg from the output of `evaluate`."""
    for name in _NAMES:
        remove_output(output_directory / name, _ORIGIN.source)

    with (
        write_output(output_directory / _TABLE_NAME, _ORIGIN) as path,
        write_csv_rows(path, _COLUMNS) as write_row,
    ):
        for image in metrics:
            values = (
                image.sample.name,
                image.true_count,
                image.count,
                image.error,
                image.match_count,
                image.out_of_domain,
            )
            write_row(dict(zip(_COLUMNS, values, strict=True)))

    with write_output(output_directory / _PLOT_NAME, _ORIGIN) as path:
        plot_predicted_against_true(
            path,
            predicted=[image.count for image in metrics],
            true=[image.true_count for image in metrics],
        )

    by_error = sorted(metrics, key=lambda image: abs(image.error), reverse=True)
    for name, image in zip(_OVERLAY_NAMES, by_error, strict=False):
        if image.prediction is None:
            break
        with write_output(output_directory / name, _ORIGIN) as path:
            save_image(_draw_errors(image, image.prediction), path)


def _draw_errors(metrics: ImageMetrics, prediction: Prediction) -> Image.Image:
    request, result, radius = prediction
    true_points = metrics.sample.points
    matches = match_points(result.points, true_points, radius)
    is_hit = matches >= 0
    layers = {
        "hits": (true_points[is_hit], "cyan"),
        "misses": (true_points[~is_hit], "yellow"),
        "false positives": (np.delete(result.points, matches[is_hit], axis=0), "magenta"),
    }
    image = draw_preview(request.decode, result.box)
    for points, color in layers.values():
        draw_points(image, result.box, points, color)
    draw_caption(image, f"predicted {metrics.count:,.1f}, true {metrics.true_count:,}")
    for line, (name, (points, color)) in enumerate(layers.items(), 1):
        draw_caption(image, f"{name}: {len(points):,}", line=line, color=color)
    return image
