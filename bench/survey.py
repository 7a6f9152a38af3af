"""The coverage and width of survey intervals: python bench/survey.py MODEL DATA"""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.tables import format_table
from psgcnet.console import create_application, run_application
from psgcnet.data.dataset import read_dataset
from psgcnet.inference.counter import load
from psgcnet.survey.estimator import Vector, compute_probabilities, draw_order, estimate_total
from psgcnet.survey.sampling import count_windows
from psgcnet.train.validation import subsample_evenly


def _simulate(
    model_counts: Vector, true_counts: Vector, sample_count: int, repetitions: int
) -> list[str]:
    probabilities = compute_probabilities(model_counts)
    rows = []
    for seed in range(repetitions):
        order = draw_order(probabilities, seed)
        labeled = true_counts[order[:sample_count]]
        total, interval = estimate_total(model_counts[order], probabilities[order], labeled)
        rows.append((total, *interval, labeled.sum()))
    totals, lows, highs, click_counts = np.transpose(rows)
    true_total = true_counts.sum()
    return [
        f"{totals.mean() / true_total - 1:+.1%}",
        f"{np.mean((lows <= true_total) & (true_total <= highs)):.1%}",
        f"{np.median(highs - lows) / 2 / true_total:.1%}",
        f"{click_counts.mean():,.0f}",
    ]


def main(
    model: str,
    data: Path,
    samples: int = 40,
    repetitions: int = 2000,
    split: str = "test",
    max_images: Annotated[int, typer.Option(help="The limit of surveyed images.")] = 1000,
    frame_step: int | None = None,
) -> None:
    """Survey a labeled dataset many times, with labels from its ground truth.

    Example: python bench/survey.py crowd part_B
    """
    images = subsample_evenly(read_dataset(data, frame_step=frame_step).split(split), max_images)
    results = load(model).count_many(sample.image for sample in images)
    model_parts, true_parts = [], []
    for sample, result in zip(images, results, strict=True):
        boxes, class_counts = count_windows(result, sample.image)
        points = np.minimum(sample.points, np.subtract(sample.image.size, 0.5))[:, None]
        model_parts.append(class_counts.sum(1))
        true_parts.append(((points >= boxes[:, :2]) & (points < boxes[:, 2:])).all(2).sum(0))
    model_counts, true_counts = np.concatenate(model_parts), np.concatenate(true_parts, dtype=float)

    model_error = model_counts.sum() / true_counts.sum() - 1
    print(f"{len(images)} images, {len(true_counts):,} windows, model error {model_error:+.1%}\n")
    designs = {"psgcnet": model_counts, "uniform, no model": np.zeros_like(model_counts)}
    rows = [
        [name, *_simulate(counts, true_counts, samples, repetitions)]
        for name, counts in designs.items()
    ]
    print(format_table(["design", "bias", "coverage", "median half-width", "clicks"], rows))


if __name__ == "__main__":
    run_application(create_application(main))
