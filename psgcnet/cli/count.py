"""psgcnet count"""

import json
import logging
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from psgcnet.cli.shared_options import ModelOption, RegionsOption, ResolutionOption, ScaleOption
from psgcnet.console import (
    DeviceOption,
    JsonOption,
    PrecisionOption,
    render_options,
    show_progress,
)
from psgcnet.urls import is_url

logger = logging.getLogger(__name__)


def count(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Images, directories, rasters, videos, or one rtsp:// URL."
        ),
    ],
    model: ModelOption = "crowd",
    out: Annotated[Path | None, typer.Option(help="Write counts.csv in this directory.")] = None,
    regions: RegionsOption = None,
    every: Annotated[int, typer.Option(help="Count every Nth frame of a video or stream.")] = 1,
    duration: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End a live stream after this time.")
    ] = None,
    overlays: Annotated[bool, typer.Option("--overlays", help="Write heat maps.")] = False,
    density: Annotated[bool, typer.Option("--density", help="Write density maps.")] = False,
    points: Annotated[
        str | None, typer.Option(help="Write points: csv, labelme, geojson, gpkg.")
    ] = None,
    report: Annotated[bool, typer.Option("--report", help="Write report.html.")] = False,
    cluster: Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")] = None,
    scale: ScaleOption = None,
    resolution: ResolutionOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count objects in images, directories, orthomosaics, videos or a live stream.

    Example: psgcnet count photos --model psgc.onnx --out results --report
    """
    from psgcnet.count.job import count_files
    from psgcnet.count.regions import Regions
    from psgcnet.count.task import Wanted

    options = Wanted(
        regions=Regions.read(regions) if regions else None,
        every=every,
        overlays=overlays,
        density=density,
        points=points,
        report=report,
    )
    is_stream = any(map(is_url, inputs))
    with (
        _stop_on_signal() if is_stream else nullcontext() as stop,
        show_progress("Counting") as on_progress,
    ):
        rows = count_files(
            inputs,
            model,
            options,
            out=out,
            device=device,
            precision=precision,
            scale=scale,
            resolution=resolution,
            cluster=cluster,
            duration=duration,
            stop=stop,
            on_progress=on_progress,
        )
        with closing(rows):
            error_count = _print_rows(rows, as_json=as_json)

    if out and report:
        logger.info("Wrote %s and %s", out / "counts.csv", out / "report.html")
    elif out:
        logger.info("Wrote %s", out / "counts.csv")
    if error_count:
        raise typer.Exit(1)


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. A second signal has its usual effect."""
    stop = threading.Event()
    previous_handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)
    }

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def handle_signal(number: int, frame: object) -> None:
        restore_handlers()
        stop.set()

    for number in previous_handlers:
        signal.signal(number, handle_signal)
    try:
        yield stop
    finally:
        restore_handlers()


def _print_rows(rows: Iterable[dict[str, Any]], *, as_json: bool) -> int:
    """Print each row as it arrives, log their total, and return the number of error rows."""
    from psgcnet.count.totals import JobTotal

    total = JobTotal()
    row_count = 0
    error_count = 0
    for row in rows:
        if "error" in row:
            error_count += 1
            row = row | {"error": render_options(row["error"])}
            location = f"{row['input']}, frame {row['frame']}" if "frame" in row else row["input"]
            logger.error("%s: %s", location, row["error"])
        if "warning" in row:
            row = row | {"warning": render_options(row["warning"])}
            logger.warning("%s: %s", row["input"], row["warning"])
        if as_json:
            print("," if row_count else "[", json.dumps(row), flush=True)
        elif "count" in row:
            print(_format_row(row), flush=True)
        row_count += 1
        total.add_row(row)
    if as_json:
        print("]" if row_count else "[]")
    for line in total.describe():
        logger.info("%s", line)
    return error_count


def _format_row(row: dict[str, Any]) -> str:
    text = f"{row['count']:>10,.1f}  {row['input']}"
    if "frame" in row:
        text += f"  frame {row['frame']} at {row['time']:.2f} s"
    if "interval" in row:
        low, high = row["interval"]
        text += f"  (90%: {low:,.0f} to {high:,.0f})"
    text += _format_classes(row)
    if row.get("out_of_domain"):
        text += "  OUT OF DOMAIN"
    if "unique" in row:
        text += f"  ({row['unique']['count']:,.1f} outside earlier inputs)"
    fraction = row.get("out_of_domain_fraction", 0)
    if 0 < fraction < 1:
        text += f"  ({fraction:.1%} of the area is out of domain)"
    if row.get("dropped_frames"):
        text += f"  {row['dropped_frames']:,} dropped"
    for name, region in row.get("regions", {}).items():
        value = f"{region['count']:,.1f}" if "count" in region else "outside"
        text += f"\n{value:>10}    {name}{_format_classes(region)}"
        if "per_hectare" in region:
            text += f"  ({region['per_hectare']:,.1f} per hectare)"
    return text


def _format_classes(row: dict[str, Any]) -> str:
    classes = row.get("classes", {})
    if len(classes) < 2:
        return ""
    return "  [" + ", ".join(f"{name} {count:,.1f}" for name, count in classes.items()) + "]"
