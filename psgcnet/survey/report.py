"""A survey's HTML report: its totals, a map of its windows, and a methods paragraph."""

import base64
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgcnet import __version__
from psgcnet.media.map_geometry import wrap_longitudes
from psgcnet.output_directory import Origin, write_output
from psgcnet.survey.design import Design
from psgcnet.visualization.html_report import render_template
from psgcnet.visualization.plots import encode_window_map

_GAP_FACTOR = 1.05  # between images that have no position


def write_survey_report(directory: str | os.PathLike[str], summary: Mapping[str, Any]) -> Path:
    """Write report.html from the result of `estimate_survey`, and return its path."""
    directory = Path(directory)
    design = Design.load(directory)
    is_georeferenced = all(item.corners for item in design.inputs)
    corners = _get_map_corners(design) if is_georeferenced else _arrange_in_rows(design)
    used_count = summary["labeled_samples"] + len(summary["skipped_samples"])
    image = encode_window_map(
        _place_windows(design, corners),
        design.class_counts.sum(1),
        used_count,
        is_georeferenced=is_georeferenced,
    )
    values = {
        "summary": summary,
        "rows": list(list_estimates(summary)),
        "design": design,
        "has_overlap": any(item.unique_area for item in design.inputs),
        "is_georeferenced": is_georeferenced,
        "window_size": np.median(design.boxes[:, 2:] - design.boxes[:, :2], axis=0).tolist(),
        "map": base64.b64encode(image).decode(),
        "version": __version__,
    }
    path = directory / "report.html"
    with write_output(path, Origin("psgcnet survey estimate")) as temporary_path:
        render_template(temporary_path, "survey.html", values)
    return path


def list_estimates(summary: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the title and the estimate of the total, of each class and of each region."""
    regions = ((f"in {name}", part) for name, part in summary.get("regions", {}).items())
    for title, part in [("total", summary), *regions]:
        yield title, part
        if len(part.get("classes", ())) > 1:
            for name, estimate in part["classes"].items():
                yield name if part is summary else f"{name} {title}", estimate


def _get_map_corners(design: Design) -> NDArray[np.float64]:
    corners = np.array([item.corners for item in design.inputs])
    corners[..., 0] = wrap_longitudes(corners[..., 0], corners[0, 0, 0])
    return corners


def _arrange_in_rows(design: Design) -> NDArray[np.float64]:
    sizes = np.array([item.size for item in design.inputs])
    rows, columns = np.divmod(np.arange(len(sizes)), math.ceil(math.sqrt(len(sizes))))
    origins = np.stack([columns, rows], 1) * sizes.max(0) * _GAP_FACTOR
    return (origins[:, None] + sizes[:, None] * [[0, 0], [1, 0], [0, 1]]) * [1, -1]


def _place_windows(design: Design, corners: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each window's (4, 2) vertices, given three corners of each input."""
    sizes = np.array([item.size for item in design.inputs])[design.input_indices]
    fractions = design.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] / sizes[:, None]
    origins, axes = np.split(corners[design.input_indices], [1], axis=1)
    return origins + fractions @ (axes - origins)
