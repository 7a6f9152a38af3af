"""Removing the predictions in a sample's ignored regions, which have no ground truth."""

from dataclasses import replace

import numpy as np

from psgcnet.data.records import Sample
from psgcnet.inference.intervals import compute_interval
from psgcnet.inference.result import Result
from psgcnet.model.metadata import Metadata


def exclude_ignored_regions(result: Result, sample: Sample, metadata: Metadata) -> Result:
    """Zero each density cell whose center is in an ignored region, and count again."""
    if not sample.ignored_regions:
        return result
    import shapely

    x, y = ((edges[:-1] + edges[1:]) / 2 for edges in result.compute_cell_edges())
    density = result.class_density.copy()
    for vertices in sample.ignored_regions:
        (left, top), (right, bottom) = vertices.min(0), vertices.max(0)
        columns = slice(*x.searchsorted([left, right]))
        rows = slice(*y.searchsorted([top, bottom]))
        is_ignored = shapely.intersects_xy(shapely.Polygon(vertices), x[columns], y[rows, None])
        density[:, rows, columns][:, is_ignored] = 0

    interval = None
    if result.interval is not None:
        count = float(density.sum(dtype=np.float64))
        interval = compute_interval(count, metadata.validation.get("interval"))
    return replace(result, class_density=density, interval=interval)
