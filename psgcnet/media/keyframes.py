"""Random access to a video's keyframes, which decode without any other frame."""

from pathlib import Path
from typing import Any

from psgcnet.errors import InputError
from psgcnet.media.images import ImageSource
from psgcnet.media.video import AvFrameImage, open_video

_MAX_KEYFRAMES = 200
_MICROSECONDS = 1_000_000


def list_keyframes(path: Path) -> dict[int, int]:
    """Return the seek positions of evenly spread keyframes, by their nominal frame numbers."""
    positions: dict[int, int] = {}
    with open_video(path) as stream:
        start, duration = stream.container.start_time or 0, stream.container.duration or 0
        step = max(duration // _MAX_KEYFRAMES, _MICROSECONDS // 2)
        for position in range(start, start + duration + 1, step):
            if (packet := _seek_keyframe(stream, position)) is not None:
                timestamp = packet.pts or packet.dts or 0
                seconds = timestamp * stream.time_base - start / _MICROSECONDS
                positions.setdefault(max(round(seconds * (stream.guessed_rate or 1)), 0), position)
    if not positions:
        raise InputError("has no keyframe", "copy it again, or convert it to MP4", path=path)
    return positions


def read_keyframe(path: Path, position: int) -> ImageSource:
    with open_video(path) as stream:
        packet = _seek_keyframe(stream, position)
        for frame in [*stream.decode(packet), *stream.decode(None)]:
            return AvFrameImage.from_frame(frame, stream)
    raise InputError("has a damaged keyframe", "copy it again", path=path)


def _seek_keyframe(stream: Any, position: int) -> Any:
    stream.container.seek(position)
    return next((packet for packet in stream.container.demux(stream) if packet.is_keyframe), None)
