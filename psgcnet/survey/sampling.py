"""Counting a survey's inputs, and writing the windows that people label."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from psgcnet.count.inputs import plan_tasks
from psgcnet.count.overlap import PHOTO_OVERLAP_REMEDY, mark_overlaps, read_valid_area
from psgcnet.count.task import Task, Wanted
from psgcnet.count.writers import write_csv_rows
from psgcnet.errors import InputError, OutputExistsError, ParameterError
from psgcnet.hashing import hash_bytes, hash_file
from psgcnet.inference.counter import Counter, load
from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.inference.zonal_counts import ClassZonalCounter
from psgcnet.media.images import ImageSource, list_skipped_parts, open_image
from psgcnet.media.rasters import LONGITUDE_LATITUDE, Raster, get_georeferenced_raster
from psgcnet.media.windows import WindowGrid
from psgcnet.output_directory import Origin, lock_directory, require_replaceable, write_output
from psgcnet.parallel import map_in_threads, zip_with_outputs
from psgcnet.runtime import resolve_model_path
from psgcnet.runtime.runner import describe_runner
from psgcnet.survey import window_files
from psgcnet.survey.design import DESIGN_NAME, Design, SurveyInput
from psgcnet.survey.estimator import MIN_SAMPLES, compute_probabilities, draw_order

MAX_SAMPLES = 10_000

_TABLE_NAME = "samples.csv"
_COLUMNS = ("input", "left", "top", "right", "bottom", "image", "labels")
_ORIGIN = Origin("psgcnet survey sample")

logger = logging.getLogger(__name__)


def sample_survey(
    inputs: Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    model: str | os.PathLike[str] = "crowd",
    *,
    samples: int = 40,
    seed: int = 0,
    assume_disjoint: bool = False,
    device: str = "auto",
    scale: float | None = None,
    resolution: float | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Design:
    """Write samples.csv and its images in `out`. A repeated call with more `samples` adds some.

    `assume_disjoint` accepts photos whose GPS positions suggest that they overlap.
    """
    if not MIN_SAMPLES <= samples <= MAX_SAMPLES:
        raise ParameterError(
            f"`samples` must be from {MIN_SAMPLES} to {MAX_SAMPLES}, got {samples}"
        )
    if seed < 0:
        raise ParameterError(f"`seed` must be >= 0, got {seed}")
    directory = Path(out)
    tasks = mark_overlaps(plan_tasks(map(Path, inputs), Wanted(), None))
    _check_inputs(tasks, assume_disjoint=assume_disjoint)
    counter = load(model, device, scale=scale, resolution=resolution)
    versions = [(task.path.name, task.path.stat().st_size) for task in tasks]
    model_digest = hash_file(resolve_model_path(model, ".onnx"))
    options = [float(value or 0) for value in (scale, resolution)]
    key = hash_bytes(repr((versions, model_digest, seed, options)).encode())

    with lock_directory(directory):
        require_replaceable(directory / _TABLE_NAME, _ORIGIN.source)
        if (directory / DESIGN_NAME).exists():
            design = Design.load(directory)
            if design.key != key:
                cause = "has a survey of other inputs, or with another model, scale or seed"
                raise OutputExistsError(cause, "use another `out`", path=directory)
        else:
            logger.info("Counting with %s: %s", model, describe_runner(counter.runner))
            design = _create_design(counter, tasks, seed, on_progress)
            design = replace(design, key=key, model=Path(model).name)

        sample_count = min(max(samples, design.sample_count), len(design.boxes))
        for index in range(design.sample_count, sample_count):
            labels_path = directory / f"{design.get_sample_name(index)}.csv"
            if labels_path.exists():
                cause = "would be taken for the labels of a new sample"
                raise OutputExistsError(cause, "move it, or use another `out`", path=labels_path)
        design = replace(design, sample_count=sample_count)
        _write_images(design, tasks, directory)
        design.save(directory)
        _write_table(design, directory)
    return design


def count_windows(result: Result, image: ImageSource) -> tuple[NDArray, NDArray]:
    """Return the (N, 4) windows of an image, and the model's (N, classes) counts in them."""
    side = window_files.WINDOW_SIDE / result.scale
    grid = WindowGrid.from_side(image.size, side)
    counts = [result.select_classes([name]).resized(grid.shape) for name in result.class_names]
    return grid.get_boxes(np.arange(len(grid))), np.reshape(counts, (-1, len(grid))).T.astype(float)


def _check_inputs(tasks: Sequence[Task], *, assume_disjoint: bool) -> None:
    if not tasks:
        raise ParameterError("`inputs` is empty")
    for task in tasks:
        if task.has_frames:
            cause = "is a video, whose frames show the same objects"
            raise InputError(cause, "survey images or an orthomosaic", path=task.name)
        if task.overlapping_photo and not assume_disjoint:
            raise InputError(
                f"may overlap {task.overlapping_photo}, by their GPS positions",
                f"{PHOTO_OVERLAP_REMEDY}, or add `assume_disjoint=True` if they do not overlap",
                path=task.name,
            )
        if parts := list_skipped_parts(open_image(task.path)):
            cause = f"its {', '.join(parts)} would not be counted"
            raise InputError(cause, "save each as an image", path=task.name)


def _create_design(
    counter: Counter, tasks: Sequence[Task], seed: int, on_progress: Callable[[float], None]
) -> Design:
    inputs, boxes, counts = [], [], []
    out_of_domain_count = 0

    def report_progress(index: int, fraction: float) -> None:
        on_progress((index + fraction) / len(tasks))

    requests = (
        CountRequest(task.path, on_progress=partial(report_progress, index))
        for index, task in enumerate(tasks)
    )
    results = zip_with_outputs(counter.count_many, requests)
    for task, (request, result) in zip(tasks, results, strict=True):
        image_boxes, image_counts = _count_unique_windows(task, request.image, result)
        inputs.append(_describe_input(task, request.image))
        boxes.append(image_boxes)
        counts.append(image_counts)
        if result.out_of_domain:
            out_of_domain_count += 1
    if out_of_domain_count:
        logger.warning(
            "%d of %d inputs are unlike the model's training images, so the interval will be wide",
            out_of_domain_count,
            len(tasks),
        )

    class_counts = np.concatenate(counts)
    if not len(class_counts):
        raise InputError("has no valid pixels", "check the inputs", path=tasks[0].name)
    input_indices = np.repeat(np.arange(len(tasks)), list(map(len, boxes)))
    probabilities = compute_probabilities(class_counts.sum(1))
    order = draw_order(probabilities, seed)
    return Design(
        key="",
        model="",
        seed=seed,
        classes=list(counter.runner.metadata.classes),
        inputs=inputs,
        sample_count=0,
        input_indices=input_indices[order],
        boxes=np.concatenate(boxes)[order],
        class_counts=class_counts[order],
        probabilities=probabilities[order],
    )


def _count_unique_windows(
    task: Task, image: ImageSource, result: Result
) -> tuple[NDArray, NDArray]:
    """Omit the windows that have only nodata, or that an earlier raster shows."""
    boxes, counts = count_windows(result, image)
    if not isinstance(image, Raster):
        return boxes, counts
    import shapely

    polygons = shapely.box(*boxes.T)
    is_used = np.ones(len(boxes), bool)
    if not counts.any(1).all():  # masked pixels have no density
        is_used = counts.any(1) | shapely.intersects(polygons, read_valid_area(image))
    if task.unique_area is not None:
        parts = shapely.intersection(polygons, task.unique_area)
        areas = shapely.area(parts)
        is_used &= areas >= 1
        zonal_counter = ClassZonalCounter(result)
        for index in np.flatnonzero(is_used & (areas < shapely.area(polygons))):
            counts[index] = list(zonal_counter.count_polygons([parts[index]]).values())
    return boxes[is_used], counts[is_used].clip(0)


def _describe_input(task: Task, image: ImageSource) -> SurveyInput:
    corners = None
    if raster := get_georeferenced_raster(image):
        pixels = np.array([[0, 0], [1, 0], [0, 1]], float) * image.size
        corners = raster.to_map(pixels, LONGITUDE_LATITUDE).tolist()
    unique_area = None if task.unique_area is None else task.unique_area.wkb_hex
    return SurveyInput(task.name, str(task.path), image.size, unique_area, corners)


def _write_images(design: Design, tasks: Sequence[Task], directory: Path) -> None:
    """Existing images stay, because a person may have marked the counted objects in them."""
    indices_by_input = defaultdict(list)
    for index in range(design.sample_count):
        name = design.get_sample_name(index)
        paths = (directory / f"{name}.png", window_files.get_view_path(directory, name))
        if not all(path.exists() for path in paths):
            indices_by_input[design.input_indices[index]].append(index)

    def write_samples_of(input_index: int) -> None:
        reader = open_image(tasks[input_index].path).decode()
        for index in indices_by_input[input_index]:
            name, box = design.get_sample_name(index), tuple(design.boxes[index].tolist())
            view = window_files.read_view(reader, box)
            window_files.save_png(window_files.get_view_path(directory, name), view)
            with write_output(directory / f"{name}.png", _ORIGIN) as path:
                window_files.save_png(path, window_files.read_window(reader, box))

    list(map_in_threads(write_samples_of, indices_by_input))


def _write_table(design: Design, directory: Path) -> None:
    with (
        write_output(directory / _TABLE_NAME, _ORIGIN) as path,
        write_csv_rows(path, _COLUMNS) as write_row,
    ):
        for index in range(design.sample_count):
            name = design.get_sample_name(index)
            box = design.boxes[index].tolist()
            cells = (design.get_input(index).name, *box, f"{name}.png", f"{name}.csv")
            write_row(dict(zip(_COLUMNS, cells, strict=True)))
