"""The overhead of `count_many`, with a runner that takes no time: python bench/pipeline.py"""

import sys
import tempfile
from concurrent.futures import Future
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
import typer

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.tables import format_machine
from psgcnet.bench.throughput import cycle_sources, measure_decode_fps, measure_stream
from psgcnet.bench.timing import describe_machine
from psgcnet.console import create_application, run_application
from psgcnet.data.synthetic import write_synthetic_dataset
from psgcnet.inference.counter import Counter
from psgcnet.model.metadata import Architecture, Metadata, compute_density_size
from psgcnet.parallel import get_core_count
from psgcnet.runtime.runner import Frames, Outputs, PendingOutputs, Runner

_ROUND_COUNT = 15


class NullRunner(Runner):
    backend, device, precision = "no network", "cpu", "fp32"
    metadata = Metadata(Architecture(context=256))

    def submit(self, frames: Frames) -> PendingOutputs:
        rows, columns = map(compute_density_size, frames[0].shape[:2])
        future: Future[Outputs] = Future()
        future.set_result(Outputs(np.zeros((len(frames), rows, columns), np.float32)))
        return future


def measure_overhead(source: Path, seconds: float) -> dict[str, float]:
    """Return the median images per second of interleaved rounds."""
    counter = Counter(NullRunner())
    decode_rates, count_rates = [], []
    for _ in range(_ROUND_COUNT):
        decode_rates.append(measure_decode_fps(counter, source, seconds / _ROUND_COUNT))
        results = counter.count_many(cycle_sources(counter, source))
        count_rates.append(measure_stream(results, seconds / _ROUND_COUNT, get_core_count()))
    return {"fps": median(count_rates), "decode_fps": median(decode_rates)}


def main(
    source: Annotated[Path | None, typer.Option(help="By default, synthetic 1080p JPEGs.")] = None,
    seconds: Annotated[float, typer.Option(help="For each measurement.")] = 30,
) -> None:
    """Compare count_many without a network to decoding alone, both on all cores.

    Example: python bench/pipeline.py --source photos
    """
    with tempfile.TemporaryDirectory() as directory:
        if source is None:
            source = Path(directory)
            write_synthetic_dataset(source, 4, (1920, 1080))
        results = measure_overhead(source, seconds)
    print("count_many: {fps:,.1f} FPS; decoding alone: {decode_fps:,.1f} FPS".format(**results))
    print(f"ratio: {results['fps'] / results['decode_fps']:.0%}")
    print(format_machine(describe_machine()))


if __name__ == "__main__":
    run_application(create_application(main))
