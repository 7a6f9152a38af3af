"""psgcnet check"""

import json
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from psgcnet.cli.dataset_options import (
    DataArgument,
    FormatOption,
    FrameStepOption,
    IncludeUnreviewedOption,
    LabelOption,
    UnlabelledOption,
    format_dataset_arguments,
)
from psgcnet.console import JsonOption, render_options
from psgcnet.errors import ParameterError

if TYPE_CHECKING:
    from psgcnet.data.records import Problem, Sample

_MAX_PRINTED_PROBLEMS = 100

logger = logging.getLogger(__name__)


def check(
    data: DataArgument,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", help="Write example images with their points to this directory."),
    ] = None,
    entropy: Annotated[
        bool, typer.Option("--entropy", help="Also write each example's posterior entropy map.")
    ] = False,
    format: FormatOption = None,
    label: LabelOption = None,
    unlabelled: UnlabelledOption = None,
    frame_step: FrameStepOption = None,
    include_unreviewed: IncludeUnreviewedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Validate a dataset, and print its statistics and problems.

    Example: psgcnet check photos --out samples
    """
    from psgcnet.data.dataset import read_dataset
    from psgcnet.data.summary import select_examples, summarize_dataset

    if entropy and output_directory is None:
        raise ParameterError("--entropy requires an output directory", "add --out DIR")
    dataset = read_dataset(
        data,
        format=format,
        labels=label or (),
        unlabelled=unlabelled,
        frame_step=frame_step,
        include_unreviewed=include_unreviewed,
    )
    summary = summarize_dataset(dataset)
    if output_directory is not None:
        examples = select_examples(dataset)
        _write_point_overlays(examples, output_directory)
        if entropy:
            _write_entropy_maps(examples, output_directory)

    if as_json:
        for entry in summary["problems"] + summary["left_out"]:
            entry["message"] = render_options(entry["message"])
        print(json.dumps(summary, indent=2))
    else:
        _print_summary(summary)
        _print_problems(dataset.problems)
    dataset.raise_for_errors(for_training=True)

    arguments = ["psgcnet", "train", str(data)]
    arguments += format_dataset_arguments(format, unlabelled, frame_step)
    for name in label or []:
        arguments += ["--label", name]
    if include_unreviewed:
        arguments.append("--include-unreviewed")
    logger.info("Next: %s", shlex.join([*arguments, "--out", "runs/first"]))


def _write_point_overlays(examples: dict[str, "Sample"], output_directory: Path) -> None:
    from psgcnet.visualization.drawing import draw_sample, save_image

    for stem, sample in examples.items():
        save_image(draw_sample(sample), output_directory / f"{stem}.points.jpg")


def _write_entropy_maps(examples: dict[str, "Sample"], output_directory: Path) -> None:
    from psgcnet.train.settings import Settings
    from psgcnet.visualization.drawing import save_image
    from psgcnet.visualization.entropy import draw_entropy_map

    for stem, sample in examples.items():
        image = draw_entropy_map(sample, Settings.sigma, Settings.margin)
        save_image(image, output_directory / f"{stem}.entropy.png")


def _print_summary(summary: dict[str, Any]) -> None:
    print(
        f"{summary['images']:,} images ({summary['images_without_objects']:,} with no objects) "
        f"and {summary['points']:,} points, in {summary['format']} format"
    )
    for name, split in summary["splits"].items():
        regions = f" in {split['regions']:,} regions" if "regions" in split else ""
        print(f"  {name:<7}{split['images']:>8,} images {split['points']:>10,} points{regions}")
    if summary["left_out"]:
        print("left out, of {images:,} images and {points:,} points:".format(**summary["found"]))
        for omission in summary["left_out"]:
            print(f"  {render_options(omission['message'])}")
    if summary["ignored_regions"]:
        print(f"ignored regions: {summary['ignored_regions']:,}, masked in training and evaluation")
    if summary["classes"]:
        classes = (f"{name} ({count:,})" for name, count in summary["classes"].items())
        print("classes:", ", ".join(classes))
        print("counting:", ", ".join(summary["counted"]), "(choose with --label)")
    if summary["smallest"]:
        print("sizes: {}x{} to {}x{}".format(*summary["smallest"], *summary["largest"]))
    if summary["ground_resolution"]:
        print(f"ground resolution (GSD): {summary['ground_resolution']:.3g} m")
    if summary["spacing"]:
        spacing, scale = summary["spacing"], summary["scale"]
        print(f"spacing: {spacing:.1f} pixels, which suggests scale {scale:g}")


def _print_problems(problems: list["Problem"]) -> None:
    errors_first = sorted(problems, key=lambda problem: problem.severity)
    for problem in errors_first[:_MAX_PRINTED_PROBLEMS]:
        print(f"{problem.severity}: {render_options(str(problem))}")
    omitted_count = len(problems) - _MAX_PRINTED_PROBLEMS
    if omitted_count > 0:
        print(f"--json lists {omitted_count} more.")
