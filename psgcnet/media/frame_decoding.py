"""Decoding a video stream in display order, with a placeholder for each frame that is damaged.

A threaded decoder reports an error some packets late, and drops other frames without any error.
So each packet is numbered, and a frame is lost if no output carries its packet's number.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from psgcnet.media.truncation import get_container_format

_DEFAULT_FRAME_RATE = 25
_MAX_REORDER_DEPTH = 16  # frames; the limit of H.264 and HEVC
_MAX_THREAD_COUNT = 16  # FFmpeg's automatic choice; each delays the output by a frame
_MAX_RETAINED_PACKETS = 1000
_MAX_MARKER_BYTES = 8  # a packet with only an end-of-sequence marker
# Other codecs, and interlaced video, also have intact packets that give no frame.
_ONE_FRAME_PER_PACKET_CODECS = ("h264", "hevc", "av1", "vp9", "mjpeg", "mpeg2video", "prores")
_MPEG_FORMATS = ("mpeg", "mpegts")  # may be cut or concatenated at any byte
_FORMATS_WITHOUT_PTS = ("avi", "mpeg")  # for all frames, or for some


class DecodedFrame(NamedTuple):
    time: float  # seconds since the first frame; strictly increasing
    frame: Any  # a PyAV frame, or None if it is lost or has concealed errors


class _Slot(NamedTuple):
    """A packet's position in the display order, by which slots compare."""

    segment: int  # increases where timestamps restart, as in concatenated recordings
    timestamp: float  # seconds
    packet_number: int
    expects_frame: bool


def decode_frames(stream: Any) -> Iterator[DecodedFrame]:
    """The nth frame gets the nth smallest timestamp, because AVI stores only decoding times."""
    frame_rate = stream.guessed_rate
    if get_container_format(stream) == "mpeg":  # FFmpeg guesses from the few timestamps there are
        frame_rate = stream.codec_context.framerate or frame_rate
    period = 1 / float(frame_rate or _DEFAULT_FRAME_RATE)
    segment = None
    offset = 0.0
    time = -period
    for slot, frame in _StreamDecoder(stream, period):
        if slot.segment != segment:
            segment, offset = slot.segment, time + period - slot.timestamp
        stored_time = slot.timestamp + offset
        time = stored_time if stored_time > time else time + period
        yield DecodedFrame(time, frame)


class _StreamDecoder:
    """Iterates over (slot, frame or None)."""

    def __init__(self, stream: Any, period: float) -> None:
        self._stream = stream
        self._codec = stream.codec_context
        self._period = period
        self._format = get_container_format(stream)
        self._has_frame_per_packet = (
            self._codec.codec.canonical_name in _ONE_FRAME_PER_PACKET_CODECS
        )
        self._slots: list[_Slot] = []  # a heap
        self._frames: deque[Any] = deque()  # decoded, and not yet yielded
        self._awaited_numbers: set[int] = set()  # of the slots that have no frame yet
        self._error_count = 0  # errors that are not yet attributed to a slot
        self._recent_groups: deque[list[Any]] = deque()  # of packets; each starts at a key frame
        self._last_slot = _Slot(0, -period, -1, expects_frame=False)
        self._last_dts: int | None = None
        self._first_key_pts: float | None = None

    def __iter__(self) -> Iterator[tuple[_Slot, Any]]:
        from av import FFmpegError

        try:
            for packet in self._stream.container.demux(self._stream):
                if packet.size:
                    self._add_slot(packet)
                    self._retain_packet(packet)
                    self._decode(packet)
                    yield from self._release_frames(is_final=False)
        except FFmpegError:
            yield from self._finish()
            raise
        yield from self._finish()

    def _add_slot(self, packet: Any) -> None:
        """Record the packet's time, and replace its pts by its number, which its frame inherits."""
        segment, timestamp, number, _ = self._last_slot
        if packet.dts is not None and self._format in _MPEG_FORMATS:
            if self._last_dts is not None and packet.dts < self._last_dts:
                segment += 1
            self._last_dts = packet.dts
        ticks = packet.dts if self._format in _FORMATS_WITHOUT_PTS else packet.pts
        timestamp = timestamp + self._period if ticks is None else float(ticks * packet.time_base)
        if self._first_key_pts is None and packet.is_keyframe:
            self._first_key_pts = -math.inf if packet.pts is None else packet.pts
        is_leading = segment == 0 and self._is_leading(packet)
        slot = _Slot(
            segment, timestamp, number + 1, packet.size > _MAX_MARKER_BYTES and not is_leading
        )
        self._last_slot = slot
        packet.pts = slot.packet_number
        if not packet.is_discard:
            heapq.heappush(self._slots, slot)
            self._awaited_numbers.add(slot.packet_number)

    def _is_leading(self, packet: Any) -> bool:
        """A stream that was cut from a longer one starts with frames that lack their references."""
        if self._first_key_pts is None:
            return self._format in _MPEG_FORMATS
        if packet.pts is None:
            return self._format == "matroska"  # its demuxer omits negative timestamps
        return bool(packet.pts < self._first_key_pts)

    def _retain_packet(self, packet: Any) -> None:
        """Keep enough packets to decode the frames in flight again."""
        groups = self._recent_groups
        if packet.is_keyframe:
            while sum(map(len, list(groups)[1:])) > _MAX_REORDER_DEPTH + _MAX_THREAD_COUNT:
                groups.popleft()
            groups.append([])
        if groups:
            groups[-1].append(packet)
            if len(groups[-1]) > _MAX_RETAINED_PACKETS:
                groups.clear()

    def _decode(self, packet: Any) -> None:
        from av import FFmpegError

        try:
            frames = self._codec.decode(packet)
        except FFmpegError:
            self._error_count += 1
            return
        for frame in frames:
            if frame.interlaced_frame:
                self._has_frame_per_packet = False
            if frame.pts in self._awaited_numbers:
                self._awaited_numbers.remove(frame.pts)
                self._frames.append(frame)

    def _release_frames(self, *, is_final: bool) -> Iterator[tuple[_Slot, Any]]:
        while self._slots:
            is_awaited = self._slots[0].packet_number in self._awaited_numbers
            if is_awaited and not is_final and len(self._frames) <= _MAX_REORDER_DEPTH:
                return
            slot = heapq.heappop(self._slots)
            if not is_awaited:
                frame = self._frames.popleft()
                yield slot, None if frame.is_corrupt else frame
                continue
            self._awaited_numbers.remove(slot.packet_number)
            is_lost = slot.expects_frame and (self._has_frame_per_packet or self._error_count > 0)
            self._error_count = max(self._error_count - 1, 0)
            if is_lost:
                yield slot, None

    def _finish(self) -> Iterator[tuple[_Slot, Any]]:
        self._decode(None)
        if self._awaited_numbers and self._recent_groups:
            self._decode_recent_packets_again()
        yield from self._release_frames(is_final=True)

    def _decode_recent_packets_again(self) -> None:
        """Recover the frames that were still in other threads when an error ended the draining.

        Copies of a key frame push the last packets through the threads before draining starts.
        """
        previous_error_count, self._error_count = self._error_count, 0
        self._codec.flush_buffers()
        for group in self._recent_groups:
            for packet in group:
                self._decode(packet)
        padding = self._recent_groups[0][0]
        padding.pts = -1
        for _ in range(_MAX_THREAD_COUNT):
            self._decode(padding)
        self._decode(None)
        self._error_count = max(previous_error_count, self._error_count)
