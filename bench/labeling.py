"""The labeling page with a simulated user: python bench/labeling.py DATA --object-size PIXELS"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.tables import format_row, format_table
from psgcnet.console import create_application, run_application
from psgcnet.count.evaluation import evaluate, summarise
from psgcnet.count.matching import count_matches, match_points
from psgcnet.data.dataset import read_dataset
from psgcnet.data.records import Sample
from psgcnet.inference.counter import load
from psgcnet.labeling.active_session import ActiveSession
from psgcnet.labeling.selection import Selector
from psgcnet.labeling.session import MODEL_NAME
from psgcnet.model.metadata import UNNAMED_CLASS
from psgcnet.survey.window_files import LabeledPoint
from psgcnet.train.validation import subsample_evenly

_COLUMNS = [
    "seed",
    "windows",
    "points",
    "MAE / mean",
    "bias / mean",
    "next, max s",
    "update, max s",
]


def _correct_points(
    window: dict[str, Any], sample: Sample, object_size: float
) -> tuple[list[LabeledPoint], int]:
    """Return the points and the number of clicks.

    A proposal within a third of `object_size` of an object stays. One within `object_size` is
    dragged there, and any other is removed.
    """
    true = sample.points - window["box"][:2]
    true = true[((true >= 0) & (true < window["size"])).all(1)]
    proposed = np.reshape([point[:2] for point in window["points"]], (-1, 2))
    matches = match_points(proposed, true, object_size / 3)
    is_matched = matches >= 0
    wrong, missed = np.delete(proposed, matches[is_matched], 0), true[~is_matched]
    click_count = len(wrong) + len(missed) - count_matches(wrong, missed, object_size)
    true[is_matched] = proposed[matches[is_matched]]
    return [LabeledPoint(x, y, UNNAMED_CLASS) for x, y in true.tolist()], click_count


def _has_ignored_region(window: dict[str, Any], sample: Sample) -> bool:
    import shapely

    polygons = [shapely.Polygon(vertices) for vertices in sample.ignored_regions]
    return any(polygon.intersects(shapely.box(*window["box"])) for polygon in polygons)


def _simulate_user(
    session: ActiveSession, samples: dict[str, Sample], object_size: float, click_count: int
) -> tuple[float, float]:
    """Return the longest waits for a window, and for an update. Each confirmation is a click."""
    while not len((sample := samples[session.get_overview().window.path]).points):
        session.change_overview()
    center = sample.points[0] - session.get_overview().window.box[:2]
    session.start(tuple(center), object_size, [])
    assert session.learner is not None
    session.learner.wait()

    durations = []
    while click_count > 0 and (window := session.describe().get("window")):
        sample = samples[session.items[session.cursor].input]
        if _has_ignored_region(window, sample):  # the ground truth has no answer
            session.skip(window["name"])
            continue
        points, corrections = _correct_points(window, sample, object_size)
        click_count -= corrections + 1
        if click_count < 0:
            break
        session.save_points(window["name"], window["revision"], points)
        start = time.perf_counter()
        session.confirm(window["name"], window["revision"] + 1)
        shown = time.perf_counter()
        session.learner.wait()
        durations.append((shown - start, time.perf_counter() - shown))
    return tuple(np.max(durations, 0))


def main(
    data: Path,
    object_size: Annotated[float, typer.Option(help="What the user measures, in pixels.")],
    label: Annotated[list[str] | None, typer.Option(help="A class to count.")] = None,
    clicks: int = 600,
    seeds: int = 3,
    split: str = "test",
    max_images: Annotated[int, typer.Option(help="The limit of evaluated images.")] = 100,
    random: Annotated[bool, typer.Option("--random", help="Choose windows at random.")] = False,
    out: Annotated[Path | None, typer.Option(help="Keep the labels in this directory.")] = None,
) -> None:
    """Label training images from their ground truth, and evaluate the quick model.

    Example: python bench/labeling.py urban_trees --object-size 12
    """
    dataset = read_dataset(data, labels=label or ())
    samples = {
        os.path.normpath(sample.path.absolute()): sample for sample in dataset.split("train")
    }
    test_samples = subsample_evenly(dataset.split(split), max_images)
    mean_count = np.mean([len(sample.points) for sample in test_samples])
    print(f"{len(test_samples)} {split} images, with a mean count of {mean_count:.1f}\n")
    print(format_table(_COLUMNS))
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = (out or Path(temporary_directory)) / f"seed_{seed}"
            directory.mkdir(parents=True)
            selector = Selector(seed, ["random"]) if random else None
            session = ActiveSession(samples, directory, seed=seed, selector=selector)
            durations = _simulate_user(session, samples, object_size, clicks)
            session.close()
            metrics = summarise(evaluate(load(directory / MODEL_NAME, "cpu"), test_samples))
            state = session.describe()
        errors = (f"{metrics[name] / mean_count:.1%}" for name in ("mae", "bias"))
        cells = [seed, state["confirmed_windows"], state["confirmed_points"], *errors]
        print(format_row([*cells, *(f"{value:.2f}" for value in durations)]), flush=True)


if __name__ == "__main__":
    run_application(create_application(main))
