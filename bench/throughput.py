"""One model's speed: latency, pipelined throughput, the network alone, and files to counts."""

import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import cycle, repeat
from pathlib import Path
from typing import Any

from PIL import Image

from psgcnet.bench.timing import Timing, get_peak_host_memory, measure_latency, measure_throughput
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import InputError
from psgcnet.inference.batching import run_in_batches
from psgcnet.inference.counter import Counter
from psgcnet.inference.request import CountRequest
from psgcnet.inference.tile_inputs import read_tile
from psgcnet.media.files import walk_files
from psgcnet.media.images import ImageSource, is_image
from psgcnet.media.pixels import Size
from psgcnet.media.video import is_video
from psgcnet.parallel import get_core_count, map_in_threads
from psgcnet.runtime import open_runner
from psgcnet.runtime.runner import HostFrames, Runner


def generate_frames(size: Size, batch_size: int = 1) -> HostFrames:
    return generate_synthetic_image(size, 0, 145)[0][None].repeat(batch_size, 0)


def get_warmup_calls(runner: Runner) -> int:
    """A GPU runner captures its graph after a few calls."""
    return 1 if runner.gpu_index is None else 5


def summarize_latency(runner: Runner, frames: HostFrames, timing: Timing) -> dict[str, Any]:
    """For synchronous calls, from frames in host memory to densities in host memory."""
    return {
        "fps": len(frames) * timing.calls_per_second,
        "latency_ms": timing.get_percentiles(50, 90, 99),
        "calls": len(timing.milliseconds),
        "backend": runner.backend,
        "device": runner.device,
        "precision": runner.precision,
        "features": list(runner.features),
    }


def measure_pipelined_fps(runner: Runner, frames: HostFrames, seconds: float) -> float:
    """As `summarize_latency`, but each batch is submitted before the previous one is awaited."""
    pending = [runner.submit(frames)]

    def run_batch() -> None:
        pending.append(runner.submit(frames))
        pending.pop(0).result()

    rate = measure_throughput(run_batch, seconds=seconds)
    pending[0].result()
    return len(frames) * rate


def measure_network_fps(runner: Runner, frames: HostFrames, seconds: float) -> float:
    run_network = runner.bind_input(frames)
    warmup_calls = get_warmup_calls(runner) - 1
    return len(frames) * measure_throughput(run_network, seconds=seconds, warmup_calls=warmup_calls)


def measure_model(
    model: str,
    size: Size = (1920, 1080),
    batch_size: int = 1,
    seconds: float = 5,
    source: Path | None = None,
    device: str = "auto",
    precision: str | None = None,
) -> dict[str, Any]:
    frames = generate_frames(size, batch_size)
    start = time.perf_counter()
    runner = open_runner(model, device, precision)
    runner(frames)
    setup_seconds = time.perf_counter() - start

    warmup_calls = get_warmup_calls(runner)
    timing = measure_latency(lambda: runner(frames), seconds=seconds, warmup_calls=warmup_calls)
    results = summarize_latency(runner, frames, timing)
    if runner.gpu_index is not None:
        results["pipelined_fps"] = measure_pipelined_fps(runner, frames, seconds / 2)
    network_fps = measure_network_fps(runner, frames, seconds / 2)
    with tempfile.TemporaryDirectory() as directory:
        if source is None:  # an image that the model's scale resizes to `size`
            image_size = [round(side / runner.metadata.preprocessing.scale) for side in size]
            image = Image.fromarray(frames[0]).resize(image_size)
            image.save(Path(directory, "image.jpg"), quality=92)
        end_to_end = measure_end_to_end(
            Counter(runner, search_scales=False), source or Path(directory), seconds
        )

    return results | {
        "size": size,
        "batch": batch_size,
        "network_fps": network_fps,
        "tflops": _get_flops_per_pixel(runner) * size[0] * size[1] * network_fps / 1e12,
        "end_to_end": {"source": str(source or "a synthetic JPEG"), **end_to_end},
        "setup_seconds": setup_seconds,
        "peak_mb": _get_memory_use(runner),
    }


def cycle_sources(counter: Counter, path: Path) -> Iterator[Path | ImageSource]:
    """Yield a directory's images or a video's frames, endlessly."""
    while is_video(path):
        yield from (frame.image for frame in counter.read_video(path) if frame.image is not None)
    paths = list(filter(is_image, walk_files(path))) if path.is_dir() else [path]
    if not paths:
        raise InputError("contains no images", "check `source`", path=path)
    yield from cycle(paths)


def measure_decode_fps(counter: Counter, path: Path, seconds: float) -> float:
    """Decode on the host, on all cores."""
    host_counter = Counter(counter.runner, decode_on_gpu=False)
    requests = map(CountRequest, cycle_sources(host_counter, path))
    return measure_stream(map_in_threads(counter.decode, requests), seconds, get_core_count())


def measure_end_to_end(counter: Counter, path: Path, seconds: float) -> dict[str, float]:
    """Return the images per second of `count_many`, and of its two stages alone."""
    runner = counter.runner
    request = CountRequest(next(cycle_sources(counter, path)))
    reader = counter.decode(request)
    tiles = counter.plan_tiles(request).tiles
    frames = [(None, read_tile(reader, tile, runner).frame) for tile in tiles]
    # Enough to capture a graph for full batches, and to fill the pipeline's queues.
    warmup_count = 1 if runner.gpu_index is None else 200
    outputs = run_in_batches(runner, (frame for image in repeat(frames) for frame in image))
    tiles_per_second = measure_stream(outputs, 0.3 * seconds, warmup_count)
    return {
        "fps": measure_stream(
            counter.count_many(cycle_sources(counter, path)), seconds, warmup_count
        ),
        "decode_fps": measure_decode_fps(counter, path, 0.3 * seconds),
        "network_fps": tiles_per_second / len(tiles),
    }


def measure_stream(items: Generator[Any, None, None], seconds: float, warmup_count: int) -> float:
    with closing(items):
        return measure_throughput(lambda: next(items), seconds=seconds, warmup_calls=warmup_count)


def _get_flops_per_pixel(runner: Runner) -> float:
    """An export stores the value. A checkpoint's runner has imported torch already."""
    if flops := runner.metadata.export.get("flops_per_pixel"):
        return float(flops)
    from psgcnet.model.network import compute_flops_per_pixel

    return compute_flops_per_pixel(runner.metadata.architecture)


def _get_memory_use(runner: Runner) -> dict[str, float]:
    memory = {"host": get_peak_host_memory()}
    if runner.torch_device:
        free_bytes, total_bytes = sys.modules["torch"].cuda.mem_get_info(runner.torch_device)
        memory["GPU"] = (total_bytes - free_bytes) / 2**20
    return {name: megabytes for name, megabytes in memory.items() if megabytes}
