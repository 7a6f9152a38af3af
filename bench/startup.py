"""Each command as a whole process, against a lower bound: python bench/startup.py"""

import compileall
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.console import create_application, run_application

# These images are outside the domain of `crowd`, so the cases fix the scale, to skip the search.
_WRITE_IMAGES = """
from pathlib import Path
from psgcnet.data.synthetic import write_synthetic_dataset
write_synthetic_dataset(Path("one"), 1, (1024, 768))
write_synthetic_dataset(Path("large"), 1, (3264, 2448))
write_synthetic_dataset(Path("few"), 4, (1024, 768))
write_synthetic_dataset(Path("many"), 40, (1024, 768))
"""
_DECODE = (
    "import glob, PIL.Image; "
    "images = [PIL.Image.open(p).convert('RGB') for p in glob.glob('{}/*.jpg')]"
)
_NETWORK = (
    "; import numpy, psgcnet.runtime; runner = psgcnet.runtime.open_runner('crowd', 'cpu')"
    "; [runner(numpy.asarray(p)[None]) for p in images]"
)
_LOSS = (
    "import torch, psgcnet; d = torch.rand(1, 1, {0}, {0}, requires_grad=True); "
    "psgcnet.BayesianLoss()(d, [torch.rand({1}, 2) * 8 * {0}]).backward()"
)
_COUNT = "import psgcnet; psgcnet.load('crowd', 'cpu', scale=1)('{}/field_0.jpg').points"
_OPEN_PAGE = (
    "import os, psgcnet.labeling.server as s; manager = s.open_session(['{}'], 'labels'); "
    "s.create_server(manager.__enter__()); os._exit(0)"
)
_ESTIMATE = (
    "import glob, pathlib, sys, psgcnet.cli; sys.argv[1:] = ['survey', 'estimate', '{0}_survey']; "
    "[pathlib.Path(p[:-3] + 'csv').write_text('x,y') for p in glob.glob('{0}_survey/*.png')]; "
    "psgcnet.cli.main()"
)
_TRAIN = "train {} --out run --overwrite --init crowd --steps 5 --scale 1 --device cpu"


def _list_cases() -> list[tuple[str, str, str, str]]:
    """Return the name and code of each case and its bound. Code without "import" is a command."""
    torch = ("import torch", "import torch")

    def get_inference_bound(directory: str) -> tuple[str, str]:
        return "decoding and the network", _DECODE.format(directory) + _NETWORK

    rows = [("--help", "--help", "Python", "import sys")]
    for directory, size in (("one", "1024x768"), ("large", "3264x2448")):
        rows += [
            (
                f"count, {size}",
                f"count {directory} --scale 1 --device cpu",
                *get_inference_bound(directory),
            ),
            (
                f"load, count and points, {size}",
                _COUNT.format(directory),
                *get_inference_bound(directory),
            ),
        ]
    for directory, size in (("few", "4 images"), ("many", "40 images")):
        rows += [
            (f"check, {size}", f"check {directory}", "decoding", _DECODE.format(directory)),
            (
                f"eval, {size}",
                f"eval crowd {directory} --scale 1 --device cpu",
                *get_inference_bound(directory),
            ),
            (
                f"survey sample, {size}",
                f"survey sample {directory} --out {directory}_survey --scale 1 --device cpu",
                *get_inference_bound(directory),
            ),
            (
                f"survey estimate, {size}",
                _ESTIMATE.format(directory),
                "import matplotlib",
                "import matplotlib.figure",
            ),
            (
                f"label, until its page is served, {size}",
                _OPEN_PAGE.format(directory),
                "import fastapi",
                "import fastapi, uvicorn",
            ),
            (f"train 5 steps, {size}", _TRAIN.format(directory), "import timm", "import timm"),
        ]
    return [
        *rows,
        ("BayesianLoss, 250 points", _LOSS.format(64, 250), *torch),
        ("BayesianLoss, 2,500 points", _LOSS.format(200, 2500), *torch),
        ("PSGCNet()", "import psgcnet; psgcnet.PSGCNet()", *torch),
        ("export", "export crowd --format onnx", "import timm", "import timm"),
        (
            "fps, for 1 s",
            "fps --engine crowd --seconds 1 --device cpu",
            *get_inference_bound("one"),
        ),
    ]


def _measure_process(code: str, directory: str) -> str:
    arguments = ["-c", code] if "import" in code else ["-m", "psgcnet", *shlex.split(code)]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=directory,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"exit status {status} from: {code}")
    return f"{time.perf_counter() - start:.2f} | {usage.ru_maxrss / 1024:,.0f}"


def main(
    only: Annotated[str, typer.Option(help="Run the rows whose name contains this.")] = "",
) -> None:
    """Time each command and Python call once, including start-up.

    Example: python bench/startup.py --only count
    """
    print("| call | s | MB | lower bound | s | MB |\n|---|---|---|---|---|---|")
    compileall.compile_dir(Path(__file__).resolve().parents[1] / "psgcnet", quiet=1)  # as pip does
    bounds: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as directory:
        _measure_process(_WRITE_IMAGES, directory)
        for name, code, bound, bound_code in (row for row in _list_cases() if only in row[0]):
            bounds[bound_code] = bounds.get(bound_code) or _measure_process(bound_code, directory)
            result = _measure_process(code, directory)
            print(f"| {name} | {result} | {bound} | {bounds[bound_code]} |", flush=True)


if __name__ == "__main__":
    run_application(create_application(main))
