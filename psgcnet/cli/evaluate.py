"""psgcnet eval"""

import json
import logging
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from psgcnet.cli.dataset_options import (
    DataArgument,
    FoldOption,
    FormatOption,
    FrameStepOption,
    LabelOption,
    UnlabelledOption,
    log_dataset_summary,
)
from psgcnet.cli.shared_options import ResolutionOption, ScaleOption
from psgcnet.console import DeviceOption, JsonOption, PrecisionOption, show_progress

# The key in the summary, the title and the format specification.
_COUNT_METRICS = (
    ("mae", "MAE", ".2f"),
    ("rmse", "RMSE", ".2f"),
    ("bias", "bias", ".2f"),
    ("relative_error", "relative error", ".1%"),
)

logger = logging.getLogger(__name__)


def eval(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A file, or a bundled model.")],
    data: DataArgument,
    split: Annotated[str | None, typer.Option(help="test (by default), val, train or all.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write a table, a plot and overlays.")] = None,
    radius: Annotated[
        float | None, typer.Option(min=0, help="Points match within this many pixels.")
    ] = None,
    format: FormatOption = None,
    label: LabelOption = None,
    unlabelled: UnlabelledOption = None,
    fold: FoldOption = None,
    frame_step: FrameStepOption = None,
    scale: ScaleOption = None,
    resolution: ResolutionOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a model on labeled images.

    Example: psgcnet eval runs/cars/best.pth photos --out review
    """
    from psgcnet.count.class_selection import select_model_classes
    from psgcnet.count.domain_warnings import DOMAIN_REMEDY
    from psgcnet.count.evaluation import evaluate, summarise
    from psgcnet.count.review import lock_review_directory, write_review
    from psgcnet.count.split_selection import select_split
    from psgcnet.data.dataset import read_dataset
    from psgcnet.inference.counter import load
    from psgcnet.runtime.runner import describe_runner

    counter = load(model, device, precision, scale=scale, resolution=resolution)
    dataset = read_dataset(data, format, (), unlabelled, fold, frame_step=frame_step)
    dataset, classes = select_model_classes(dataset, counter.runner.metadata, label or ())
    split, samples = select_split(dataset, counter, split)

    runner = describe_runner(counter.runner)
    logger.info("Evaluating on %d images, split '%s': %s", len(samples), split, runner)
    log_dataset_summary(dataset)
    with lock_review_directory(out) if out else nullcontext():
        with show_progress("Counting") as on_progress:
            metrics = evaluate(counter, samples, radius, on_progress, classes=classes)
        if out:
            write_review(metrics, out)
    summary = {"split": split, **summarise(metrics)}
    if flagged_count := summary["out_of_domain"]:
        logger.warning(
            "%d of %d images are out of domain; %s", flagged_count, len(metrics), DOMAIN_REMEDY
        )

    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        _print_summary(summary)
    logger.info("Next: %s", shlex.join(["psgcnet", "count", "IMAGES", "--model", model]))


def _print_summary(summary: dict[str, Any]) -> None:
    print(f"{summary['images']:,} images, with {summary['mean_count']:,.1f} objects on average")
    for key, title, style in _COUNT_METRICS:
        confidence = "too few distinct images for an interval"
        if summary["confidence"][key] is not None:
            low, high = summary["confidence"][key]
            confidence = f"95%: {low:{style}} to {high:{style}}"
        print(f"{title:<15}{summary[key]:>8{style}}   ({confidence})")
    print("GAME 1, 2, 3:", ", ".join(f"{value:.2f}" for value in summary["game"].values()))
    print(
        f"points: precision {summary['precision']:.3f}, recall {summary['recall']:.3f}, "
        f"F-score {summary['f_score']:.3f}"
    )
    if summary["coverage"] is not None:
        print(f"coverage of the 90% intervals: {summary['coverage']:.1%}")
    if summary["out_of_domain"] is not None:
        print(f"out of domain: {summary['out_of_domain']:,} of {summary['images']:,} images")
    for name, part in summary["classes"].items():
        print(
            f"{name}: {part['mean_count']:,.1f} on average, MAE {part['mae']:.2f}, "
            f"bias {part['bias']:+.2f}, F-score {part['f_score']:.3f}"
        )
    for name, subset in summary["subsets"].items():
        print(
            f"{name:<8} MAE {subset['mae']:.2f}, RMSE {subset['rmse']:.2f}, "
            f"{subset['images']} images"
        )
