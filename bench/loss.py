"""The loss, forward and backward, against its baselines: python bench/loss.py"""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench import loss_baselines
from psgcnet.bench.loss_baselines import Loss
from psgcnet.bench.tables import format_machine, format_row, format_table, write_json
from psgcnet.bench.timing import describe_machine, measure_extra_memory, measure_interleaved
from psgcnet.console import DeviceOption, create_application, run_application
from psgcnet.data.formats import read_annotations
from psgcnet.kernels import BayesianLoss, PackedPoints
from psgcnet.model.metadata import compute_density_size
from psgcnet.runtime import cuda
from psgcnet.runtime.devices import describe_device

OURS, OURS_GRAPHED = "ours", "ours, CUDA graph"
_MAX_DENSE_PAIRS = 1_400_000_000  # one such matrix is 5.6 GB
_MAX_KEOPS_CPU_PAIRS = 100_000_000  # above it, one call takes most of a minute

logger = logging.getLogger("psgcnet.bench")


class Case(NamedTuple):
    name: str
    size: tuple[int, int]
    points: list[np.ndarray]


def generate_cases(real: Path | None = None) -> Iterator[Case]:
    random = np.random.default_rng(0)

    def generate(name: str, size: tuple[int, int], counts: list[int], clustered: bool) -> Case:
        points = [random.uniform(0, size, (count, 2)) for count in counts]
        if not clustered:
            return Case(name, size, points)
        centers = (random.choice(uniform[:12], len(uniform)) for uniform in points)
        points = [random.normal(center, size[1] / 14) % size for center in centers]
        return Case(f"{name}, clustered", size, points)

    for clustered in (False, True):
        yield generate("512 crop, 250 points", (512, 512), [250], clustered)
        yield generate("8 crops of 512, 250 points each", (512, 512), [250] * 8, clustered)
        yield generate("1024x768, 3,138 points", (1024, 768), [3138], clustered)
        yield generate("1920x1080, 455 points", (1920, 1080), [455], clustered)
        yield generate("3072x2048, 12,865 points", (3072, 2048), [12865], clustered)
        yield generate("9728x6472, 128,650 points", (9728, 6472), [128650], clustered)
    yield generate("512 crop, 2 points", (512, 512), [2], False)
    yield generate("8 crops of 0 to 3 points", (512, 512), [0, 1, 2, 3] * 2, False)
    mixed_counts = [0, 3, 2000, 40, 1, 700, 12, 150]
    yield generate("8 crops of 0 to 2,000 points", (512, 512), mixed_counts, True)
    for path in sorted(real.glob("*.csv")) if real else ():
        width, height = map(int, path.stem.split("_")[-1].split("x"))
        points = read_annotations(path)["csv"][0].points
        yield Case(f"real, {width}x{height}, {len(points):,} points", (width, height), [points])


def create_baselines() -> dict[str, Loss]:
    baselines = {
        "dense": loss_baselines.create_dense_loss(),
        "batched": loss_baselines.compute_batched_loss,
        "compiled": loss_baselines.create_compiled_loss(),
    }
    if find_spec("pykeops"):
        baselines["keops"] = loss_baselines.create_keops_loss()
    else:
        logger.info("KeOps is skipped; pip install pykeops adds it")
    return baselines


def measure_case(
    case: Case, baselines: dict[str, Loss], device: torch.device, seconds: float
) -> dict[str, Any]:
    """Return the latency and memory of each implementation, after checking that they agree."""
    width, height = map(compute_density_size, case.size)
    generator = torch.Generator().manual_seed(0)
    density = torch.rand(len(case.points), 1, height, width, generator=generator) / 20
    density = density.to(device).requires_grad_()
    points = [torch.tensor(array, dtype=torch.float32, device=device) for array in case.points]

    def run_step(loss: Callable[..., Tensor], annotations: Any = points) -> tuple[Tensor, Tensor]:
        value = loss(density, annotations)
        return value.detach(), torch.autograd.grad(value, density)[0]

    pair_count = max(map(len, points)) * height * width
    steps = {OURS: partial(run_step, BayesianLoss())}
    for name, loss in baselines.items():
        is_keops_on_cpu = name == "keops" and device.type == "cpu"
        if pair_count <= (_MAX_KEOPS_CPU_PAIRS if is_keops_on_cpu else _MAX_DENSE_PAIRS):
            steps[name] = partial(run_step, loss)
    expected_value, expected_gradient = steps[OURS]()
    for name, step in steps.items():
        value, gradient = step()
        # In float32, an expected count within rounding of its target may get the other sign.
        gradient_error = (gradient - expected_gradient).abs().mean()
        if not (abs(value / expected_value - 1) < 1e-4 and gradient_error < 1e-3):
            raise RuntimeError(f"{case.name}: {name} gives {value}, expected {expected_value}")

    functions: dict[str, Callable[[], object]] = dict(steps)
    if device.type == "cuda":
        packed = PackedPoints.from_lists(points).to(device)
        functions[OURS_GRAPHED] = _capture_step(lambda: run_step(BayesianLoss(), packed)[1])
    results: dict[str, Any] = {
        name: timing.get_percentiles(10, 50, 90)
        for name, timing in measure_interleaved(functions, seconds).items()
    }
    for name, step in steps.items():
        results[name]["extra_mb"] = measure_extra_memory(step, device.type == "cuda")
    return results


def _capture_step(compute_gradient: Callable[[], Tensor]) -> Callable[[], Tensor]:
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = compute_gradient()
    stream.synchronize()
    replay = cuda.capture_graph(compute_gradient, stream)
    torch.testing.assert_close(replay(), expected, rtol=0, atol=0)
    return replay


def compute_speedups(results: dict[str, Any], variant: str = OURS) -> dict[str, float]:
    """Return each baseline's median time over that of `variant`."""
    return {
        name: result["p50"] / results[variant]["p50"]
        for name, result in results.items()
        if name not in (OURS, OURS_GRAPHED)
    }


def format_header(names: list[str]) -> str:
    titles = [f"{name}, ms" for name in names]
    return format_table(["case", *titles, "dense / ours", "fastest / ours", "MB", "dense MB"])


def format_case(case_name: str, results: dict[str, Any], names: list[str]) -> str:
    times = [f"{results[name]['p50']:.3g}" if name in results else "not run" for name in names]
    speedups = compute_speedups(results)
    ratios = [f"{speedups['dense']:.1f}", f"{min(speedups.values()):.1f}"] if speedups else ["", ""]
    memory = [results.get(name, {}).get("extra_mb") for name in (OURS, "dense")]
    return format_row(
        [case_name, *times, *ratios, *("" if mb is None else f"{mb:,.0f}" for mb in memory)]
    )


def main(
    device: DeviceOption = "auto",
    seconds: Annotated[float, typer.Option(help="For each implementation in each case.")] = 0.9,
    real: Annotated[Path | None, typer.Option(help="A directory of NAME_WxH.csv files.")] = None,
    only: Annotated[str, typer.Option(help="Run the cases whose name contains this.")] = "",
    out: Annotated[Path | None, typer.Option(help="Write loss.json and loss.png here.")] = None,
) -> None:
    """Compare the loss with a dense loop, its batched form, torch.compile and KeOps.

    Example: python bench/loss.py --out results
    """
    torch_device = cuda.get_torch_device(device)
    baselines = create_baselines()
    names = [OURS, OURS_GRAPHED, *baselines] if torch_device.type == "cuda" else [OURS, *baselines]
    machine = {"device": describe_device(torch_device.index), **describe_machine()}
    print(f"{format_machine(machine)}\n\n{format_header(names)}")
    results = {}
    for case in generate_cases(real):
        if only in case.name:
            results[case.name] = measure_case(case, baselines, torch_device, seconds)
            print(format_case(case.name, results[case.name], names), flush=True)
    if out:
        write_json(out / "loss.json", {"machine": machine, "cases": results})
        title = machine["cpu"] if torch_device.type == "cpu" else machine["device"]
        _plot_times(results, names, out / "loss.png", title)


def _plot_times(results: dict[str, Any], names: list[str], path: Path, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    for name in names:
        times = [case[name]["p50"] if name in case else np.nan for case in results.values()]
        axes.plot(times, list(results), "o", label=name)
    axes.set(xscale="log", xlabel="forward and backward, ms", title=title)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    run_application(create_application(main))
