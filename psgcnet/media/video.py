"""Decoding video files and encoding H.264, with PyAV."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from psgcnet.atomic import atomic_write
from psgcnet.errors import InputError
from psgcnet.extras import import_optional
from psgcnet.media.frame_decoding import decode_frames
from psgcnet.media.images import ImageSource, InMemoryImage
from psgcnet.media.pixels import Patch, RegionReader, Size
from psgcnet.media.truncation import is_truncated

SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".asf"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob"),
}
MAX_FRAMES = 10_000_000
MAX_FRAME_PIXELS = 100_000_000

# Without these, a playlist with a video's suffix could open other files or connect to servers.
_OPTIONS = {"format_whitelist": "mov,avi,matroska,mpegts,mpeg,asf", "protocol_whitelist": "file"}
_TIME_BASE = Fraction(1, 1000)
_UNKNOWN_FRAME_COUNT = 1 << 30  # in an AVI that FFmpeg wrote to a pipe
_MAX_PIXEL_ASPECT_RATIO = 4  # the standard ones are at most 32:11


class VideoFrame(NamedTuple):
    number: int  # from 0
    time: float  # seconds since the first frame
    image: ImageSource | None  # None if `error` is set
    progress: float = 0.0  # the fraction of the video before it; 0 if the length is unknown
    error: InputError | None = None  # why the frame does not decode


class DisplayTransform(NamedTuple):
    """From stored to displayed pixels: stretch, then transpose, then mirror."""

    pixel_aspect_ratio: float = 1.0
    is_transposed: bool = False
    flips_x: bool = False
    flips_y: bool = False

    @classmethod
    def from_frame(cls, frame: Any, stream: Any) -> Self:
        ratio = float(stream.sample_aspect_ratio or 1)
        if not 1 / _MAX_PIXEL_ASPECT_RATIO <= ratio <= _MAX_PIXEL_ASPECT_RATIO:
            ratio = 1.0
        side_data = frame.side_data.get("DISPLAYMATRIX")
        if side_data is None:
            return cls(ratio)
        # The matrix maps (x, y) to (a x + c y, b x + d y). `frame.rotation` omits mirroring.
        a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls(ratio, is_transposed=True, flips_x=c < 0, flips_y=b < 0)
        return cls(ratio, flips_x=a < 0, flips_y=d < 0)


@dataclass(frozen=True)
class AvFrameImage(InMemoryImage):
    """A PyAV frame. RGB conversion is deferred to `decode`, which runs on a worker thread."""

    frame: Any
    transform: DisplayTransform

    @classmethod
    def from_frame(cls, frame: Any, stream: Any) -> Self:
        return cls(frame, DisplayTransform.from_frame(frame, stream))

    @property
    def size(self) -> Size:
        width = max(round(self.frame.width * self.transform.pixel_aspect_ratio), 1)
        height = self.frame.height
        return (height, width) if self.transform.is_transposed else (width, height)

    def decode(self, scale: float = 1, white_level: float | None = None) -> RegionReader:
        """Non-square pixels keep their stored size, and the reader resamples them."""
        rgb = self.frame.to_ndarray(format="rgb24")
        if self.transform.is_transposed:
            rgb = rgb.swapaxes(0, 1)
        if self.transform.flips_x:
            rgb = rgb[:, ::-1]
        if self.transform.flips_y:
            rgb = rgb[::-1]
        return RegionReader.from_patch(Patch(rgb), self.size)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_frames(path: Path, frame_step: int = 1) -> Generator[VideoFrame, None, None]:
    """Yield every `frame_step`-th frame, as it is displayed. A damaged one has an `error`.

    A truncated file raises InputError after its last frame.
    """
    with open_video(path) as stream:
        frame_count = 0
        for number, (time, frame) in enumerate(decode_frames(stream)):
            frame_count += 1
            if number % frame_step:
                continue
            progress = number / stream.frames if stream.frames else 0.0
            if frame is None:
                error = InputError("the frame is damaged", "copy it again", path=path)
                yield VideoFrame(number, time, None, progress, error)
            else:
                yield VideoFrame(number, time, AvFrameImage.from_frame(frame, stream), progress)

        if frame_count == 0 or is_truncated(path, stream):
            raise InputError(f"is truncated after {frame_count} frames", "copy it again", path=path)


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """Yield the first video stream, after checking the container format and the limits."""
    av = import_optional("video", "a video")
    try:
        with av.open(str(path.resolve()), options=_OPTIONS) as container:
            yield select_video_stream(container, path)
    except av.FFmpegError as error:
        cause = f"cannot be read as video ({error.strerror})"
        raise InputError(cause, "copy it again", path=path) from error


def select_video_stream(container: Any, path: Path | str) -> Any:
    if not container.streams.video:
        raise InputError("has no video stream", "check the input", path=path)
    stream = container.streams.video[0]
    codec = stream.codec_context
    is_too_long = stream.frames > MAX_FRAMES and stream.frames != _UNKNOWN_FRAME_COUNT
    if is_too_long or codec.width * codec.height > MAX_FRAME_PIXELS:
        raise InputError(
            f"has {stream.frames:,} frames of {codec.width}x{codec.height}, over the limit of "
            f"{MAX_FRAMES:,} frames or {MAX_FRAME_PIXELS:,} pixels",
            "split or downscale it",
            path=path,
        )
    codec.thread_type = "AUTO"
    return stream


@contextmanager
def write_video(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield add_frame(image, seconds), which appends to an H.264 MP4 file.

    The first frame creates the file and sets its size. Later frames are rescaled to that.
    """
    av = import_optional("video", "an overlay video")
    with ExitStack() as stack:
        stream: Any = None
        timestamp = -1

        def add_frame(image: Image.Image, seconds: float) -> None:
            nonlocal stream, timestamp
            if stream is None:
                stream = stack.enter_context(_open_h264_stream(av, path, image.size))
            timestamp = max(round(seconds / _TIME_BASE), timestamp + 1)
            frame = av.VideoFrame.from_image(image)
            frame.pts = timestamp
            frame.time_base = _TIME_BASE
            stream.container.mux(stream.encode(frame))

        yield add_frame


@contextmanager
def _open_h264_stream(av: Any, path: Path, size: Size) -> Iterator[Any]:
    with (
        atomic_write(path) as temporary_path,
        av.open(str(temporary_path.resolve()), "w", options={"movflags": "+faststart"}) as output,
    ):
        stream = output.add_stream("libx264", options={"preset": "ultrafast"})
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"  # requires even sides
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.time_base = _TIME_BASE
        yield stream
        output.mux(stream.encode())
