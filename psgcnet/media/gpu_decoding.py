"""Decoding JPEGs (nvJPEG) and video (NVDEC) into GPU memory, with TorchCodec.

Each decoder is compared with the CPU decoder on first use. On an error or a mismatch, the CPU
decoder takes over and the cause is logged.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from psgcnet.errors import summarize_exception
from psgcnet.extras import import_optional
from psgcnet.media.images import ImageFile, ImageSource, InMemoryImage
from psgcnet.media.pixels import Patch, RegionReader, Size
from psgcnet.media.truncation import get_container_format, is_truncated
from psgcnet.media.video import AvFrameImage, VideoFrame, open_video, read_frames

if TYPE_CHECKING:
    from torch import Tensor

BATCH_SIZE = 8
_MAX_MEAN_DIFFERENCE = 2.0  # gray levels; the decoders upsample chroma differently
_MAX_TIME_DIFFERENCE = 1e-4  # seconds
_INDEXED_FORMATS = ("mov", "matroska")  # the others' timestamps need the CPU decoder's repairs
_JPEG_END_MARKER = b"\xff\xd9"
# Importing TorchCodec raises OSError or RuntimeError if its native libraries do not load.
_DECODER_ERRORS = (RuntimeError, ValueError, OSError, ImportError, IndexError)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceImage(InMemoryImage):
    """An image in device memory. `decode` copies it to the host."""

    tensor: "Tensor"  # (H, W, 3), uint8

    @property
    def size(self) -> Size:
        return self.tensor.shape[1], self.tensor.shape[0]

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        return RegionReader.from_patch(Patch(self.tensor.contiguous().cpu().numpy()), self.size)


class GpuDecoder:
    """Thread-safe. `device` is a PyTorch device name, such as "cuda:0"."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._is_jpeg_verified: bool | None = None  # None until the first JPEG

    def supports(self, image: ImageFile) -> bool:
        return image.is_plain_jpeg and self._is_jpeg_verified is not False

    def decode_jpegs(self, images: Sequence[ImageFile]) -> Sequence[ImageSource]:
        """Return a DeviceImage for each plain JPEG, or the input where the CPU must decode it."""
        try:
            # nvJPEG fills a truncated file with gray, where the CPU decoder reports it.
            contents = {image: image.path.read_bytes() for image in images}
            complete = [image for image in contents if contents[image].endswith(_JPEG_END_MARKER)]
            if not complete:
                return images
            import_optional("gpu-decode", "GPU decoding")
            from torchcodec.decoders import decode_jpeg

            tensors = decode_jpeg([contents[image] for image in complete], device=self._device)
            decoded = {
                image: DeviceImage(tensor.permute(1, 2, 0))
                for image, tensor in zip(complete, tensors, strict=True)
            }
            with self._lock:
                if self._is_jpeg_verified is None:
                    _verify_pixels(decoded[complete[0]], complete[0])
                    self._is_jpeg_verified = True
                    logger.info("Decoding JPEGs with TorchCodec on %s", self._device)
        except _DECODER_ERRORS as error:
            with self._lock:
                if self._is_jpeg_verified is None:
                    self._is_jpeg_verified = False
                    logger.warning("decoding JPEGs on the CPU: %s", summarize_exception(error))
            return images
        if not self._is_jpeg_verified:
            return images
        return [decoded.get(image, image) for image in images]

    def read_frames(self, path: Path, frame_step: int = 1) -> Iterator[VideoFrame]:
        """Yield the frames of `video.read_frames`. After a failure, that function continues."""
        first_image = _read_first_image_if_supported(path)
        frame_count = 0
        if first_image is not None:
            try:
                for frame in self._decode_video(path, frame_step, first_image):
                    yield frame
                    frame_count += 1
                return
            except _DECODER_ERRORS as error:
                logger.warning("%s: decoding on the CPU: %s", path, summarize_exception(error))
        yield from islice(read_frames(path, frame_step), frame_count, None)

    def _decode_video(
        self, path: Path, frame_step: int, first_image: ImageSource
    ) -> Iterator[VideoFrame]:
        import_optional("gpu-decode", "GPU decoding")
        from torchcodec.decoders import VideoDecoder

        decoder = VideoDecoder(path.resolve(), dimension_order="NHWC", device=self._device)
        if decoder.cpu_fallback:
            raise RuntimeError(str(decoder.cpu_fallback))
        first = decoder.get_frame_at(0)
        _verify_pixels(DeviceImage(first.data), first_image)
        expected_times = _list_frame_times(path)
        logger.info("%s: decoding with TorchCodec on %s", path, self._device)

        for numbers in batched(range(0, len(decoder), frame_step), BATCH_SIZE):
            frames = decoder.get_frames_at(list(numbers))
            times = (frames.pts_seconds - first.pts_seconds).tolist()
            for number, time, tensor in zip(numbers, times, frames.data, strict=True):
                # TorchCodec returns the next frame in place of one that does not decode.
                if abs(time - expected_times[number]) > _MAX_TIME_DIFFERENCE:
                    raise ValueError(f"TorchCodec did not decode frame {number}")
                yield VideoFrame(number, time, DeviceImage(tensor), number / len(decoder))


def _read_first_image_if_supported(path: Path) -> ImageSource | None:
    """Return None for a video whose frames or times TorchCodec would get differently."""
    with open_video(path) as stream:
        if get_container_format(stream) not in _INDEXED_FORMATS or is_truncated(path, stream):
            return None
    with closing(read_frames(path)) as frames:
        image = next(frames).image
    if not isinstance(image, AvFrameImage):
        return None
    transform = image.transform
    is_mirrored = transform.is_transposed ^ transform.flips_x ^ transform.flips_y
    return None if is_mirrored or transform.pixel_aspect_ratio != 1 else image


def _list_frame_times(path: Path) -> list[float]:
    """Return the seconds of each frame since the first, from the packets alone."""
    with open_video(path) as stream:
        packets = stream.container.demux(stream)
        timestamps = sorted(p.pts for p in packets if p.pts is not None and not p.is_discard)
        return [float((timestamp - timestamps[0]) * stream.time_base) for timestamp in timestamps]


def _verify_pixels(actual: ImageSource, expected: ImageSource) -> None:
    if actual.size != expected.size:
        raise ValueError(f"TorchCodec decoded the size {actual.size}, expected {expected.size}")
    first, second = (image.decode().read_window(0, 0, *image.size) for image in (actual, expected))
    difference = np.abs(first.rgb.astype(np.int16) - second.rgb).mean()
    if difference > _MAX_MEAN_DIFFERENCE:
        raise ValueError(f"TorchCodec's pixels differ by {difference:.1f} gray levels on average")
