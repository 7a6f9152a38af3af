"""python export/to_trt.py ckpt.pth, which is also psgcnet export."""

import logging
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.console import create_application, parse_size, run_application

logger = logging.getLogger("psgcnet.export")


def export(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help="A .pth, or a bundled model.")],
    out: Annotated[Path, typer.Option(help="The output stem or directory.")] = Path("psgc"),
    format: Annotated[str, typer.Option(help="engine, or onnx to stop there.")] = "engine",
    precision: Annotated[
        str | None, typer.Option(help="fp16, fp32 or int8. By default fp16; fp32 for ONNX alone.")
    ] = None,
    size: Annotated[str, typer.Option(help="The frame size to tune the engine for.")] = "1920x1080",
    min_size: Annotated[str, typer.Option(help="Smaller images are padded.")] = "256x256",
    max_size: Annotated[str, typer.Option(help="Larger images are tiled.")] = "2048x2048",
    batch: Annotated[int, typer.Option(help="The engine's maximum batch size.")] = 1,
    fixed: Annotated[bool, typer.Option("--fixed", help="Accept only --size.")] = False,
    check: Annotated[Path | None, typer.Option(help="Verify counts on these images.")] = None,
    calibrate: Annotated[Path | None, typer.Option(help="Images to calibrate INT8 on.")] = None,
) -> None:
    """Export a checkpoint to ONNX and to a TensorRT engine, and check its counts.

    Example: psgcnet export runs/cars/best.pth
    """
    from psgcnet.export import pipeline

    target = pipeline.Target(
        format=format,
        precision=precision,
        size=parse_size(size),
        min_size=parse_size(min_size),
        max_size=parse_size(max_size),
        batch=batch,
        fixed=fixed,
    )
    path = pipeline.export(checkpoint, out, target, check=check, calibrate=calibrate)
    print(path)
    logger.info("Next: %s", shlex.join(["psgcnet", "fps", "--engine", str(path)]))


if __name__ == "__main__":
    run_application(create_application(export))
