"""psgcnet survey sample, and psgcnet survey estimate"""

import json
import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from psgcnet.cli.shared_options import ModelOption, RegionsOption, ResolutionOption, ScaleOption
from psgcnet.console import DeviceOption, JsonOption, show_progress

HELP = """Estimate a total with a 95% interval, from a model's counts and a few labeled windows.

Example: psgcnet survey sample mosaic.tif --model trees --out survey
"""

logger = logging.getLogger(__name__)


def sample(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Images, directories or rasters.")
    ],
    out: Annotated[Path, typer.Option(help="The survey's directory.")],
    model: ModelOption = "crowd",
    samples: Annotated[int, typer.Option(help="The number of windows to label.")] = 40,
    seed: Annotated[int, typer.Option(help="Seeds the draw.")] = 0,
    assume_disjoint: Annotated[
        bool, typer.Option("--assume-disjoint", help="Ignore the photos' GPS positions.")
    ] = False,
    scale: ScaleOption = None,
    resolution: ResolutionOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Count the inputs, and draw windows to label. Repeat it with more --samples to add some.

    Example: psgcnet survey sample mosaic.tif --model trees --out survey
    """
    from psgcnet.survey.sampling import sample_survey

    with show_progress("Counting") as on_progress:
        design = sample_survey(
            inputs,
            out,
            model,
            samples=samples,
            seed=seed,
            assume_disjoint=assume_disjoint,
            device=device,
            scale=scale,
            resolution=resolution,
            on_progress=on_progress,
        )
    print(f"{out / 'samples.csv'}: {design.sample_count:,} of {len(design.boxes):,} windows")
    directory = shlex.quote(str(out))
    logger.info("Next: psgcnet label %s, then psgcnet survey estimate %s", directory, directory)


def estimate(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The survey's directory.")],
    regions: RegionsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate the total from the labeled samples, and write DIR/report.html.

    Example: psgcnet survey estimate survey --regions plots.geojson
    """
    from psgcnet.count.regions import Regions
    from psgcnet.survey.estimation import estimate_survey
    from psgcnet.survey.report import list_estimates, write_survey_report

    summary = estimate_survey(directory, Regions.read(regions) if regions else None)
    if as_json:
        print(json.dumps(summary, indent=2), flush=True)
    else:
        for title, row in list_estimates(summary):
            if "outside" in row:
                print(f"{'outside':>10}  {title}")
                continue
            interval = "too few samples for an interval"
            if row["interval"]:
                interval = "95%: {:,.0f} to {:,.0f}".format(*row["interval"])
            model_total = f"the model alone: {row['model_total']:,.0f}"
            print(f"{row['total']:>10,.0f}  {title}  ({interval}; {model_total})", flush=True)
    logger.info("%d of %d windows are labeled.", summary["labeled_samples"], summary["windows"])
    if additional_count := summary["samples_to_halve_interval"]:
        logger.info("About %d more would halve the interval.", additional_count)
    logger.info("Wrote %s", write_survey_report(directory, summary))
