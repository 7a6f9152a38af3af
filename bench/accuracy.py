"""The papers' comparisons on any dataset: python bench/accuracy.py DATA --out DIR"""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.atomic import atomic_write
from psgcnet.bench.tables import format_table, write_json
from psgcnet.console import create_application, run_application
from psgcnet.data.dataset import Dataset, read_dataset
from psgcnet.data.records import Sample
from psgcnet.errors import NumericalError, ParameterError
from psgcnet.hashing import hash_bytes
from psgcnet.inference.counter import load
from psgcnet.inference.request import CountRequest
from psgcnet.train.loop import train
from psgcnet.train.recipes import get_recipe
from psgcnet.train.settings import Settings

logger = logging.getLogger("psgcnet.bench")

_PUBLISHED = get_recipe("psgcnet-shanghaitech-b") | {"epochs": None}

# Each variant overrides some settings. "noise" displaces points by a fraction of the image height.
COMPARISONS: dict[str, dict[str, dict[str, Any]]] = {
    "modules": {
        "baseline": {"psm": False, "gcm": False},
        "+PSM": {"psm": True, "gcm": False},
        "+GCM": {"psm": False, "gcm": True},
        "both": {"psm": True, "gcm": True},
    },
    "losses": {
        "Gaussian": {"loss": "gaussian", "sigma": 15.0, "count_weight": 0.0},
        "Bayesian": {"loss": "bayesian"},
        "Bayesian+": {"loss": "bayesian+"},
    },
    "recipes": {"ours": {}, "the paper's": _PUBLISHED},
    "lambda": {f"{v:g}": {"count_weight": v} for v in (0.0, 0.001, 0.01, 0.1, 1.0, 10.0)},
    "sigma": {f"{v:g}": {"sigma": v} for v in (0.1, 1.0, 4.0, 8.0, 16.0, 32.0)},
    "margin": {f"{v:.0%}": {"margin": v} for v in (0.03, 0.05, 0.15, 0.3, 0.6, 1.0)},
    "noise": {f"{v:.0%}": {"noise": v} for v in (0.0, 0.01, 0.02, 0.04, 0.06)},
    "backbones": {name: {"backbone": name} for name in ("vgg19", "vgg16", "alexnet")},
}


def add_label_noise(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    random = np.random.default_rng(seed)
    samples = []
    for sample in dataset.samples:
        shift = fraction * sample.image.size[1] * random.uniform(-1, 1, sample.points.shape)
        samples.append(replace(sample, points=(sample.points + shift).clip(0, sample.image.size)))
    return replace(dataset, samples=samples)


def compute_test_errors(
    dataset: Dataset, settings: Settings, noise: float, test_samples: list[Sample], out: Path
) -> list[float]:
    """Train and test, resuming from any results that `out` already has."""
    run_key = repr((settings, noise, dataset.compute_fingerprint()))
    test_key = repr([str(sample.path) for sample in test_samples])
    directory = out / hash_bytes(run_key.encode())[:12]
    errors_path = directory / f"errors-{hash_bytes(test_key.encode())[:12]}.json"
    if not errors_path.exists():
        resume = (directory / "last.pth").exists()
        noisy_dataset = add_label_noise(dataset, noise, settings.seed)
        train(noisy_dataset, directory, settings, resume=resume, overwrite=True)
        counter = load(directory / "best.pth", settings.device)
        requests = (CountRequest(sample.image, sample.box) for sample in test_samples)
        pairs = zip(counter.count_many(requests), test_samples, strict=True)
        write_json(errors_path, [result.count - len(sample.points) for result, sample in pairs])
    return json.loads(errors_path.read_text())


def summarize_errors(errors: np.ndarray) -> list[str]:
    """Return the table cells for (seeds, images) errors."""
    maes = np.abs(errors).mean(1)
    rmse = np.sqrt(np.square(errors).mean(1)).mean()
    by_seed = ", ".join(f"{mae:.1f}" for mae in maes)
    return [f"{maes.mean():.1f}", by_seed, f"{rmse:.1f}", f"{errors.mean():+.1f}"]


def main(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A directory, or a label file.")],
    out: Annotated[Path, typer.Option(help="The directory of the runs, which are resumed.")],
    compare: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(COMPARISONS)}. By default the first two.")
    ] = None,
    seed: Annotated[list[int] | None, typer.Option(help="Repeatable. By default 0 and 1.")] = None,
    recipe: str = "default",
    backbone: str | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    test_on: Annotated[Path | None, typer.Option(help="Test on this other dataset.")] = None,
    every: Annotated[int, typer.Option(min=1, help="Test on every Nth image.")] = 1,
    format: str | None = None,
    label: list[str] | None = None,
) -> None:
    """Run ablations: train each variant with the same budget and seeds, and tabulate test errors.

    Example: python bench/accuracy.py part_B --out runs/modules --compare modules --steps 1000
    """
    comparisons, seeds = compare or ["modules", "losses"], seed or [0, 1]
    if unknown := set(comparisons) - set(COMPARISONS):
        raise ParameterError(
            f"`compare` must be one of {', '.join(COMPARISONS)}, got {unknown.pop()}"
        )
    dataset = read_dataset(data, format, label or ())
    test_dataset = read_dataset(test_on) if test_on else dataset
    test_dataset.raise_for_errors()
    test_samples = test_dataset.split("test") or test_dataset.split("all" if test_on else "val")
    test_samples = test_samples[::every]
    overrides: dict[str, Any] = {"backbone": backbone, "steps": steps, "minutes": minutes}
    overrides = {name: value for name, value in overrides.items() if value}

    rows = []
    for comparison in comparisons:
        for variant, changes in COMPARISONS[comparison].items():
            options = {**get_recipe(recipe), **changes, **overrides}
            options["validations"] = 1
            if comparison == "backbones":
                options |= changes
            noise = options.pop("noise", 0.0)
            try:
                runs = [Settings(**options, seed=run_seed) for run_seed in seeds]
                errors = [
                    compute_test_errors(dataset, run, noise, test_samples, out) for run in runs
                ]
                rows.append([comparison, variant, *summarize_errors(np.array(errors))])
            except NumericalError as error:
                logger.warning("%s", error)
                rows.append([comparison, variant, "training failed", "", "", ""])
    header = [f"{len(test_samples)} images", "variant", "MAE", "by seed", "RMSE", "bias"]
    table = format_table(header, rows)
    with atomic_write(out / "accuracy.md") as temporary_path:
        temporary_path.write_text(table + "\n")
    print(table)


if __name__ == "__main__":
    run_application(create_application(main))
