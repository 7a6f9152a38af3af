"""Training throughput, data loading included, against plain PyTorch: python bench/train_step.py"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path
from statistics import harmonic_mean
from typing import Annotated, Any

import torch
import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.tables import format_table, write_json
from psgcnet.bench.timing import describe_machine, measure_latency, measure_throughput
from psgcnet.bench.train_baselines import create_papers_step, create_plain_step
from psgcnet.console import DeviceOption, create_application, run_application
from psgcnet.data.dataset import read_dataset
from psgcnet.data.synthetic import write_synthetic_dataset
from psgcnet.model.network import compute_flops_per_pixel
from psgcnet.runtime.cuda import get_torch_device
from psgcnet.runtime.devices import describe_device
from psgcnet.train import setup
from psgcnet.train.settings import Settings
from psgcnet.train.trainer import DTYPES, Trainer

_BASELINES = {"papers": create_papers_step, "plain": create_plain_step}
_PASSES_PER_STEP = 3  # the backward pass takes twice the FLOPs of the forward pass


def measure_variant(variant: str, data: Path, settings: Settings, seconds: float) -> dict[str, Any]:
    """Measure "papers", "plain" or "ours". Ours is averaged over its two BatchNorm phases."""
    samples = read_dataset(data).split("train")
    device = get_torch_device(settings.device)
    settings = setup.resolve_settings(settings, samples, device)
    result: dict[str, Any] = {
        "backbone": settings.backbone,
        "crop": settings.crop,
        "device": describe_device(device.index),
        "precision": setup.choose_precision(settings.precision, device),
        "batch": settings.batch,
        "mode": "eager",
    }

    def measure_crop_rate(run_step: Any) -> float:
        measure_throughput(run_step, seconds=seconds / 2)  # fills the image caches
        return result["batch"] * measure_throughput(run_step, seconds=seconds, warmup_calls=0)

    if variant in _BASELINES:
        if variant == "papers":
            result |= {"batch": 1, "precision": "fp32"}
        run_step = _BASELINES[variant](settings, samples, device)
        return result | {"crops_per_second": measure_crop_rate(run_step)}

    trainer = Trainer(setup.create_network(settings), settings, device)
    preprocessing = setup.create_preprocessing(settings, samples)
    batches = setup.load_batches(settings, samples, preprocessing, device, count())
    rates = {
        "batch statistics": measure_crop_rate(lambda: trainer.step(next(batches), 0.25)),
        "frozen": measure_crop_rate(lambda: trainer.step(next(batches), 0.75)),
    }
    batches.close()
    rate = harmonic_mean(rates.values())
    width, height = settings.crop_size
    flops = (
        _PASSES_PER_STEP * compute_flops_per_pixel(trainer.network.architecture) * width * height
    )
    return result | {
        "mode": trainer.execution_mode,
        "crops_per_second": rate,
        "phases": rates,
        "tflops": rate * flops / 1e12,
    }


def measure_matmul_rate(device: torch.device, side: int = 8192) -> float:
    """Return the TFLOP/s of a large product of random matrices, in the training precision."""
    dtype = DTYPES[setup.choose_precision("auto", device)]
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / measure_latency(lambda: matrix @ matrix, seconds=0.05).median / 1e9


def format_variants(results: dict[str, dict[str, Any]]) -> str:
    header = ["variant", "batch size", "precision", "mode", "crops/s", "ours / this"]
    rows = [
        [
            name,
            result["batch"],
            result["precision"],
            result["mode"],
            f"{result['crops_per_second']:,.1f}",
            f"{results['ours']['crops_per_second'] / result['crops_per_second']:.2f}",
        ]
        for name, result in results.items()
    ]
    return format_table(header, rows)


def main(
    data: Annotated[Path | None, typer.Option(help="By default, synthetic JPEGs.")] = None,
    backbone: Annotated[str | None, typer.Option(help="By default, as in training.")] = None,
    crop: int = Settings.crop,
    seconds: Annotated[float, typer.Option(help="For each measurement.")] = 15,
    compile: Annotated[bool, typer.Option("--compile", help="Compile our network.")] = False,
    device: DeviceOption = "auto",
    out: Annotated[Path | None, typer.Option(help="Write the results to this JSON file.")] = None,
) -> None:
    """Compare the papers' training step, well-tuned plain PyTorch and ours, on one network.

    Example: python bench/train_step.py --data part_B
    """
    settings = Settings(
        backbone=backbone, crop=crop, weights="random", scale=1.0, device=device, compile=compile
    )
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        if data is None:
            data = Path(directory)
            write_synthetic_dataset(data, 40, (1024, 768), 250)
        for variant in (*_BASELINES, "ours"):
            # Training changes process-wide settings, so each variant gets a new process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                future = executor.submit(measure_variant, variant, data, settings, seconds)
                results[variant] = future.result()

    machine = describe_machine()
    print("{backbone} on {device}, crops of {crop}, ".format(**results["ours"]) + machine["cpu"])
    print(f"\n{format_variants(results)}")
    if out:
        write_json(out, {"machine": machine, "variants": results})


if __name__ == "__main__":
    run_application(create_application(main))
