"""One checkpoint on every backend and precision of this machine, side by side."""

import logging
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from psgcnet.bench.inference_baselines import EagerRunner
from psgcnet.bench.throughput import (
    cycle_sources,
    generate_frames,
    get_warmup_calls,
    summarize_latency,
)
from psgcnet.bench.timing import measure_interleaved
from psgcnet.errors import ParameterError, PsgcnetError
from psgcnet.export.pipeline import Target, export
from psgcnet.extras import find_optional
from psgcnet.inference.counter import load
from psgcnet.media.images import open_image
from psgcnet.media.pixels import Size
from psgcnet.runtime import open_runner, resolve_model_path
from psgcnet.runtime.cuda import get_torch_device
from psgcnet.runtime.onnx_runner import CUDA_PROVIDER
from psgcnet.runtime.runner import HostFrames, Runner

logger = logging.getLogger(__name__)


def compare_runners(
    runners: Mapping[str, Runner], frames: HostFrames, seconds: float
) -> dict[str, dict[str, Any]]:
    """Return each runner's latency, with its speedup and count error relative to the first."""
    counts = {}
    for name, runner in runners.items():
        for _ in range(get_warmup_calls(runner)):
            counts[name] = float(runner(frames).sum(dtype=np.float64))
    functions = {name: partial(runner, frames) for name, runner in runners.items()}
    timings = measure_interleaved(functions, seconds)
    baseline = next(iter(runners))
    return {
        name: summarize_latency(runner, frames, timings[name])
        | {
            "count": counts[name],
            "speedup": timings[baseline].median / timings[name].median,
            "difference": abs(counts[name] / counts[baseline] - 1),
        }
        for name, runner in runners.items()
    }


def compare_backends(
    model: str, size: Size, seconds: float, source: Path | None = None, device: str = "auto"
) -> list[dict[str, Any]]:
    """Return a row for each variant that runs. INT8 is calibrated on a `source` directory."""
    path = resolve_model_path(model, ".pth")
    if path.suffix.lower() not in (".pth", ".pt"):
        raise ParameterError("`compare` exports the model itself", "give it the .pth", path=path)
    frames = generate_frames(size)
    if source:
        image = open_image(next(cycle_sources(load(path, "cpu"), source)))
        rgb = image.decode().read((0, 0, *image.size), image.size).rgb
        frames = np.array(Image.fromarray(rgb).resize(size))[None]

    runners: dict[str, Runner] = {"eager": EagerRunner(path, get_torch_device(device))}
    build_seconds = {"eager": 0.0}
    with tempfile.TemporaryDirectory() as directory:
        for name, create_runner in _list_variants(path, size, source, device, directory).items():
            start = time.perf_counter()
            try:
                runners[name] = create_runner()
            except PsgcnetError as error:
                logger.warning("%s is skipped: %s", name, error)
            build_seconds[name] = time.perf_counter() - start
    results = compare_runners(runners, frames, seconds)
    if "fixed size" in results:
        results["fixed size"]["backend"] += ", fixed size"
    return [result | {"build_seconds": build_seconds[name]} for name, result in results.items()]


def _list_variants(
    path: Path, size: Size, source: Path | None, device: str, directory: str
) -> dict[str, Callable[[], Runner]]:
    @cache
    def export_once(format: str, precision: str, fixed: bool) -> Path:
        target = Target(format=format, precision=precision, size=size, fixed=fixed)
        calibrate = source if precision == "int8" else None
        return export(
            path, Path(directory, f"{format}-{precision}-{fixed}"), target, calibrate=calibrate
        )

    def open_export(format: str, precision: str, fixed: bool = False) -> Runner:
        file_precision = "fp32" if precision == "bf16" else precision
        return open_runner(export_once(format, file_precision, fixed), device, precision)

    has_gpu = get_torch_device(device).type == "cuda"
    precisions = ["fp32", "fp16"] if has_gpu else ["fp32"]
    variants: dict[str, Callable[[], Runner]] = {
        f"pytorch {precision}": partial(open_runner, path, device, precision)
        for precision in precisions
    }
    formats = []
    if not has_gpu or CUDA_PROVIDER in onnxruntime.get_available_providers():
        formats.append("onnx")
    if has_gpu and find_optional("tensorrt"):
        formats.append("engine")
    for format in formats:
        for precision in [*precisions, "int8"] if source and source.is_dir() else precisions:
            variants[f"{format} {precision}"] = partial(open_export, format, precision)
    if not has_gpu:
        variants["onnx bf16"] = partial(open_export, "onnx", "bf16")
    if formats:
        variants["fixed size"] = partial(open_export, formats[-1], precisions[-1], fixed=True)
    return variants
