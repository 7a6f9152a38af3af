"""False alarms and detections of the domain check: python bench/domain.py MODEL DATA"""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageEnhance

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.tables import format_row, format_table
from psgcnet.console import create_application, run_application
from psgcnet.data.dataset import read_dataset
from psgcnet.data.records import Sample
from psgcnet.inference.counter import load
from psgcnet.inference.result import Result
from psgcnet.media.files import walk_files
from psgcnet.media.images import is_image


def _resize(factor: float) -> Callable[[Image.Image], Image.Image]:
    return lambda image: image.resize([round(side * factor) for side in image.size])


_ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "enlarged 3.94 times": _resize(4032 / 1024),
    "enlarged 2 times": _resize(2),
    "at half the size": _resize(0.5),
    "in gray": lambda image: image.convert("L"),
    "4 times darker": lambda image: ImageEnhance.Brightness(image).enhance(0.25),
}


def _read_pixels(sample: Sample) -> Image.Image:
    return Image.fromarray(sample.image.decode().read(sample.box, sample.image.size).rgb)


def _print_row(
    name: str, results: Iterable[Result], model_scale: float, samples: Sequence[Sample] = ()
) -> None:
    rows = np.array(
        [(result.count, bool(result.out_of_domain), result.scale) for result in results]
    )
    counts, is_flagged, scales = rows.T
    is_rescaled = np.abs(np.log2(scales / model_scale)) > 0.4
    mae = ""
    if samples:
        mae = f"{np.abs(counts - [len(sample.points) for sample in samples]).mean():.2f}"
    cells = [name, len(rows), f"{is_flagged.mean():.1%}", f"{is_rescaled.mean():.1%}", mae]
    print(format_row(cells), flush=True)


def main(
    model: str,
    data: Path,
    other: Annotated[list[Path] | None, typer.Option(help="Images from another domain.")] = None,
    split: str = "test",
    max_images: Annotated[int, typer.Option(help="For each altered or other set.")] = 40,
    only: Annotated[str, typer.Option(help="Run the alterations whose name contains this.")] = "",
) -> None:
    """Run the domain check on a model's dataset, on altered copies of it, and on other images.

    Example: python bench/domain.py crowd part_B --other drone_frames
    """
    counter = load(model)
    model_scale = counter.runner.metadata.preprocessing.scale
    samples = read_dataset(data).split(split)
    print(format_table(["images", "number", "flagged", "rescaled", "MAE"]))
    results = counter.count_many(sample.image for sample in samples)
    _print_row(f"the {split} split", results, model_scale, samples)

    subset = samples[:: -(-len(samples) // max_images)]
    _print_row("a subset of it", counter.count_many(map(_read_pixels, subset)), model_scale, subset)
    for name, alter in _ALTERATIONS.items():
        if only in name:
            results = counter.count_many(alter(_read_pixels(sample)) for sample in subset)
            _print_row(f"the subset, {name}", results, model_scale, subset)
    for directory in other or ():
        paths = list(filter(is_image, walk_files(directory)))
        results = counter.count_many(paths[:: -(-len(paths) // max_images)])
        _print_row(directory.name, results, model_scale)


if __name__ == "__main__":
    run_application(create_application(main))
