"""The main workflow on synthetic images, with no download: python -m psgcnet.demo"""

import logging
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from psgcnet.console import create_application, run_application
from psgcnet.data.synthetic import write_synthetic_dataset
from psgcnet.extras import find_optional
from psgcnet.runtime.devices import list_gpus
from psgcnet.runtime.engine_file import RTX_LIBRARY

logger = logging.getLogger("psgcnet.demo")


def demo(
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("runs/demo"),
    minutes: Annotated[float, typer.Option(help="The training time.")] = 2,
) -> None:
    """Generate labeled images, then train, export, count and benchmark.

    Example: python -m psgcnet.demo --minutes 1
    """

    def run_command(command: str) -> None:
        logger.info("\n$ psgcnet %s", command)
        process = subprocess.run([sys.executable, "-m", "psgcnet", *shlex.split(command)], cwd=out)
        if process.returncode:
            raise typer.Exit(process.returncode)

    write_synthetic_dataset(out / "fields/train", 200)
    write_synthetic_dataset(out / "fields/test", 10, (768, 512), 250, seed=1000)
    library = find_optional("tensorrt")
    can_build = library == RTX_LIBRARY or bool(library and list_gpus())
    model = "psgc.plan" if can_build and list_gpus() else "psgc.onnx"
    if not can_build:
        logger.info("TensorRT cannot build here, so the demo stops at ONNX.")

    run_command(
        "train fields --out run --overwrite --backbone mobilenet --weights random --crop 128 "
        f"--scale 1 --turns --learning-rate 3e-3 --minutes {minutes}"
    )
    export_format = "engine" if can_build else "onnx"
    run_command(f"export run/best.pth --check fields/test --format {export_format}")
    run_command(f"eval {model} fields")
    run_command(f"count fields/test/field_1000.jpg --model {model} --out counts --overlays")
    run_command(f"fps --engine {model}")
    logger.info("\nThe overlay is %s", out / "counts/field_1000.overlay.jpg")


if __name__ == "__main__":
    run_application(create_application(demo))
