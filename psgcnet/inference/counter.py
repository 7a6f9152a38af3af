"""Counter: images in, counts out.

`count_many` is a pipeline of generators, each with a bounded read-ahead:
plan tiles -> decode (threads) -> read tiles (threads) -> run in batches -> stitch.
"""

import math
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import batched, groupby
from pathlib import Path
from typing import Literal, overload

from psgcnet.errors import PsgcnetError
from psgcnet.extras import find_optional
from psgcnet.inference.batching import run_in_batches
from psgcnet.inference.domain import DomainModel
from psgcnet.inference.request import CountRequest
from psgcnet.inference.result import Result
from psgcnet.inference.scale_search import search_scale_factor
from psgcnet.inference.scaling import Scaling
from psgcnet.inference.tile_inputs import (
    TileInput,
    extract_tile_output,
    read_tile,
    slice_device_tile,
)
from psgcnet.inference.tiling import Tile, TileOutput, TilePlan, plan_tiles
from psgcnet.media import gpu_decoding
from psgcnet.media.gpu_decoding import DeviceImage, GpuDecoder
from psgcnet.media.images import ImageFile, ImageSource, Source
from psgcnet.media.pixels import Box, RegionReader
from psgcnet.media.video import VideoFrame, read_frames
from psgcnet.parallel import defer_exception, get_core_count, map_in_threads
from psgcnet.runtime import open_runner
from psgcnet.runtime.runner import Runner

_MAX_PREFETCHED_PIXELS = 400_000_000  # in images that are decoded ahead of the network

type Countable = Source | ImageSource | CountRequest


@dataclass(eq=False)
class _Job:
    """The state of one request in the pipeline."""

    request: CountRequest
    plan: TilePlan | None = None
    tiles: Sequence[Tile] = ()
    device_image: DeviceImage | None = None
    tile_input: TileInput | None = None  # of the only tile, which the decoding thread reads
    outputs: list[TileOutput] = field(default_factory=list)
    error: Exception | None = None

    def list_tiles(self) -> Sequence[Tile | None]:
        """A job that has no tiles, because it failed, still needs a position in the output."""
        return self.tiles or (None,)

    def get_result(self) -> Result:
        if self.error is not None:
            raise self.error
        assert self.plan is not None
        return self.plan.stitch(self.outputs)

    @contextmanager
    def record_error(self) -> Iterator[None]:
        try:
            yield
        except (PsgcnetError, OSError) as error:
            self.error = self.error or error


class Counter:
    """Counts objects in images of any size. Thread-safe.

    Args:
        scale: resize every image by this factor, instead of the model's choice.
        resolution: the images' GSD in meters per pixel, instead of their georeference.
        search_scales: try other scales on an out-of-domain image, unless its scale is known.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        scale: float | None = None,
        resolution: float | None = None,
        search_scales: bool = True,
        decode_on_gpu: bool = True,
    ) -> None:
        self.runner = runner
        self._scaling = Scaling(runner.metadata.preprocessing, scale, resolution)
        self._search_scales = search_scales
        self._domain = (
            DomainModel.from_dict(runner.metadata.domain) if runner.metadata.domain else None
        )
        self._gpu_decoder = None
        if decode_on_gpu and runner.torch_device and find_optional("gpu-decode"):
            self._gpu_decoder = GpuDecoder(runner.torch_device)

    def __call__(self, source: Countable) -> Result:
        """Count in a file, a PIL image or an H x W x 3 uint8 RGB array."""
        (result,) = self.count_many([source])
        return result

    @overload
    def count_many(
        self, sources: Iterable[Countable], *, return_exceptions: Literal[False] = False
    ) -> Generator[Result, None, None]: ...

    @overload
    def count_many(
        self, sources: Iterable[Countable], *, return_exceptions: Literal[True]
    ) -> Generator[Result | Exception, None, None]: ...

    def count_many(
        self, sources: Iterable[Countable], *, return_exceptions: bool = False
    ) -> Generator[Result | Exception, None, None]:
        """Yield a result for each source, in order, decoding on all cores and batching the tiles.

        It reads ahead in `sources`, so an array must not be modified before its result. With
        `return_exceptions`, the error of a bad source is yielded instead of raised.
        """
        with closing(self._run_jobs(map(self._create_job, sources))) as jobs:
            for job in jobs:
                with job.record_error():
                    result = self.adapt_scale(job.request, job.get_result())
                if job.error is None:
                    yield result
                elif return_exceptions:
                    yield job.error
                else:
                    raise job.error

    def adapt_scale(self, request: CountRequest, result: Result) -> Result:
        """Count an out-of-domain image again, if another scale brings it into the domain."""
        if not (result.out_of_domain and self._search_scales) or self._scaling.is_known(
            request.image
        ):
            return result
        scale_x, scale_y = self._scaling.compute_scales(request.image)
        trial_request = request.copy_without_progress()

        def count_windows(windows: Sequence[tuple[Box, float]]) -> list[Result]:
            scales = ((box, (scale_x * factor, scale_y * factor)) for box, factor in windows)
            plans = (plan_tiles(*window, self.runner.metadata, self._domain) for window in scales)
            jobs = (_Job(trial_request, plan, plan.tiles) for plan in plans)
            return [job.get_result() for job in self._run_jobs(jobs)]

        def search() -> float | None:
            return search_scale_factor(
                result.box,
                result.scale,
                result.domain_distance or math.inf,
                lambda windows: [
                    trial.domain_distance or math.inf for trial in count_windows(windows)
                ],
            )

        factor = request.scale_cache.get_factor(search) if request.scale_cache else search()
        if factor is None:
            return result
        (rescaled,) = count_windows([(result.box, factor)])
        return rescaled if rescaled.out_of_domain is False else result

    def plan_tiles(self, request: CountRequest) -> TilePlan:
        box = request.box or (0, 0, *request.image.size)
        scales = self._scaling.compute_scales(request.image)
        plan = plan_tiles(box, scales, self.runner.metadata, self._domain)
        domain = self._domain
        if domain and self._scaling.is_too_coarse(request.image, domain.max_ground_resolution):
            return replace(plan, is_too_coarse=True)
        return plan

    def count_tiles(self, request: CountRequest, tiles: Sequence[Tile]) -> list[TileOutput]:
        """Return the outputs of some tiles of a plan, for `TilePlan.stitch` elsewhere."""
        (job,) = self._run_jobs([_Job(request, self.plan_tiles(request), tiles)])
        if job.error is not None:
            raise job.error
        return job.outputs

    def decode(self, request: CountRequest) -> RegionReader:
        """Decode on the host, at the resolution that the model needs."""
        white_level = self.runner.metadata.preprocessing.white_level
        return request.decode(max(self._scaling.compute_scales(request.image)), white_level)

    def read_video(self, path: Path, frame_step: int = 1) -> Iterator[VideoFrame]:
        """Decode a video's frames, on the GPU if the model does not need them resized."""
        if self._gpu_decoder and self._scaling.is_identity:
            return self._gpu_decoder.read_frames(path, frame_step)
        return read_frames(path, frame_step)

    def _decode_job(self, job: _Job) -> RegionReader:
        assert job.plan is not None
        return job.request.decode(
            max(job.plan.scales), self.runner.metadata.preprocessing.white_level
        )

    def _create_job(self, source: Countable) -> _Job:
        job = _Job(source if isinstance(source, CountRequest) else CountRequest(source))
        with job.record_error():
            job.plan = self.plan_tiles(job.request)
            job.tiles = job.plan.tiles
        return job

    def _run_jobs(self, jobs: Iterable[_Job]) -> Generator[_Job, None, None]:
        """Yield each job once it has the outputs of all of its tiles, or an error."""
        thread_count = get_core_count()

        def get_cost(group: Sequence[_Job]) -> float:
            sizes = [job.request.image.size for job in group if job.error is None]
            pixel_count = sum(width * height for width, height in sizes)
            return max(1, 2 * thread_count * pixel_count / _MAX_PREFETCHED_PIXELS)

        groups = map_in_threads(self._decode_group, self._group_jobs(jobs), thread_count, get_cost)
        tiles = ((job, tile) for group in groups for job in group for tile in job.list_tiles())
        inputs = map_in_threads(
            self._read_tile,
            tiles,
            thread_count,
            is_trivial=lambda item: item[0].tile_input is not None,
        )
        frames = (((job, tile, weights), frame) for job, tile, (frame, weights) in inputs)

        with closing(groups), closing(inputs):
            for (job, tile, weights), output in run_in_batches(self.runner, frames):
                if tile is not None and job.error is None:
                    with job.record_error():
                        job.outputs.append(extract_tile_output(output, tile, weights))
                    if job.request.on_progress:
                        job.request.on_progress(len(job.outputs) / len(job.tiles))
                if tile is None or tile is job.tiles[-1]:
                    yield job

    def _group_jobs(self, jobs: Iterable[_Job]) -> Iterator[Sequence[_Job]]:
        """Group consecutive JPEGs for the GPU decoder. Any other job is a group of one."""
        if self._gpu_decoder is None:
            yield from ([job] for job in jobs)
            return
        input_errors: list[Exception] = []
        for is_jpeg, run in groupby(defer_exception(jobs, input_errors), self._is_gpu_jpeg):
            yield from batched(run, gpu_decoding.BATCH_SIZE if is_jpeg else 1)
        if input_errors:
            raise input_errors[0]

    def _is_gpu_jpeg(self, job: _Job) -> bool:
        if self._gpu_decoder is None or job.plan is None:
            return False
        image = job.request.image
        return (
            isinstance(image, ImageFile)
            and self._gpu_decoder.supports(image)
            and job.plan.scales == (1, 1)
        )

    def _decode_group(self, group: Sequence[_Job]) -> Sequence[_Job]:
        if group[0].error is not None:
            return group
        images: Sequence[ImageSource] = [job.request.image for job in group]
        if self._gpu_decoder and self._is_gpu_jpeg(group[0]):
            images = self._gpu_decoder.decode_jpegs(images)  # type: ignore[arg-type]
        for job, image in zip(group, images, strict=True):
            if isinstance(image, DeviceImage) and self.runner.torch_device:
                job.device_image = image
            else:
                with job.record_error():
                    reader = self._decode_job(job)
                    if len(job.tiles) == 1:
                        job.tile_input = read_tile(reader, job.tiles[0], self.runner)
        return group

    def _read_tile(self, item: tuple[_Job, Tile | None]) -> tuple[_Job, Tile | None, TileInput]:
        job, tile = item
        tile_input, job.tile_input = job.tile_input, None
        if tile_input is None and tile is not None and job.error is None:
            with job.record_error():
                if job.device_image:
                    tile_input = slice_device_tile(job.device_image, tile, self.runner)
                tile_input = tile_input or read_tile(self._decode_job(job), tile, self.runner)
        return job, tile, tile_input or TileInput(None)


def load(
    model: str | os.PathLike[str],
    device: str = "auto",
    precision: str | None = None,
    *,
    scale: float | None = None,
    resolution: float | None = None,
) -> Counter:
    """Load a counter from a .pth, .onnx or .plan file, or by a bundled model's name."""
    return Counter(open_runner(model, device, precision), scale=scale, resolution=resolution)
