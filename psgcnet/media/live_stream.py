"""Reading a live RTSP stream at the consumer's pace, with reconnection."""

import logging
import math
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

from psgcnet.errors import NetworkError, ParameterError
from psgcnet.extras import import_optional
from psgcnet.media.video import AvFrameImage, VideoFrame, select_video_stream
from psgcnet.urls import escape_url, redact_credentials

_SCHEMES = ("rtsp", "rtsps")
# Estimating the frame rate would buffer the first second, which would then arrive stale.
_OPTIONS = {"rtsp_transport": "tcp", "format_whitelist": "rtsp", "fpsprobesize": "0"}
_TIMEOUT_SECONDS = 10  # to connect, and for each read; a stall takes two reads to detect
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.25, 8
_POLL_SECONDS = 0.1
_CLOSE_TIMEOUT_SECONDS = 1

logger = logging.getLogger(__name__)


class LiveStream:
    """Iterates over the newest frames of a stream, until `stop` is set or `duration` has passed.

    A thread decodes every frame and retains only the latest, so latency stays bounded however slow
    the consumer is. A frame's `time` is its arrival time, and like `duration` it is measured from
    the first frame. A failure before the first frame raises NetworkError; after it, the stream
    reconnects with exponential backoff. An instance can be iterated once.
    """

    def __init__(
        self,
        url: str,
        frame_step: int = 1,
        duration: float | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        url = escape_url(url)
        self.name = redact_credentials(url)
        scheme, _, address = url.partition("://")
        if scheme.lower() not in _SCHEMES:
            raise ParameterError(
                "only URLs that start with rtsp:// or rtsps:// are supported",
                "use such a stream, or download the file",
                path=self.name,
            )
        if duration is not None and not duration > 0:
            raise ParameterError(f"`duration` must be > 0, got {duration}")
        self.delivered_count = 0
        self.dropped_count = 0  # frames that a newer one replaced, up to the last delivered frame
        self.reconnection_count = 0
        self._av = import_optional("video", "a live stream")
        self._url = f"{scheme.lower()}://{address}"
        self._frame_step = frame_step
        self._duration = duration or math.inf
        self._stop = stop or threading.Event()
        self._closed = threading.Event()
        self._condition = threading.Condition()
        self._latest: VideoFrame | None = None
        self._error: Exception | None = None
        self._received_count = 0
        self._start_time = math.inf

    def __iter__(self) -> Generator[VideoFrame, None, None]:
        receiver = threading.Thread(target=self._receive, name="live-stream", daemon=True)
        receiver.start()
        try:
            while not self._stop.is_set() and time.monotonic() - self._start_time < self._duration:
                with self._condition:
                    self._condition.wait_for(lambda: self._latest or self._error, _POLL_SECONDS)
                    frame, self._latest = self._latest, None
                if frame is not None:
                    self.dropped_count = frame.number // self._frame_step - self.delivered_count
                    self.delivered_count += 1
                    yield frame
                elif self._error is not None:
                    raise self._error
        finally:
            self._closed.set()
            # The receiver ends its RTSP session at the next frame, unless the connection stalled.
            receiver.join(_CLOSE_TIMEOUT_SECONDS)

    def _receive(self) -> None:
        retry_seconds = _MIN_RETRY_SECONDS
        try:
            while True:
                previous_count = self._received_count
                cause = self._read_connection()
                if self._closed.is_set():
                    return
                if self._received_count == 0:
                    remedy = "check the address, the credentials and the camera"
                    raise NetworkError(f"cannot be opened ({cause})", remedy, path=self.name)
                if self._received_count > previous_count:
                    logger.warning("%s: connection lost (%s); reconnecting", self.name, cause)
                    retry_seconds = _MIN_RETRY_SECONDS
                if self._closed.wait(retry_seconds):
                    return
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)
        except Exception as error:  # re-raised on the consumer's thread
            self._error = error

    def _read_connection(self) -> str:
        """Publish frames until the connection ends, and return the cause.

        PyAV's exceptions contain the URL with its password, so only their `strerror` leaves here.
        """
        try:
            with self._av.open(self._url, options=_OPTIONS, timeout=_TIMEOUT_SECONDS) as container:
                stream = select_video_stream(container, self.name)
                stream.codec_context.thread_type = "SLICE"  # frame threading delays the output
                is_reconnection = self._received_count > 0
                for frame in self._decode_frames(stream):
                    if is_reconnection:
                        is_reconnection = False
                        self.reconnection_count += 1
                        logger.info("%s: reconnected", self.name)
                    self._publish(frame, stream)
        except self._av.ExitError:
            return "timed out"
        except self._av.FFmpegError as error:
            return str(error.strerror)
        return "the stream ended"

    def _decode_frames(self, stream: Any) -> Iterator[Any]:
        for packet in stream.container.demux(stream):
            if self._closed.is_set():
                return
            # Packets before the first key frame, or damaged ones, do not end the connection.
            with suppress(self._av.InvalidDataError):
                yield from packet.decode()

    def _publish(self, frame: Any, stream: Any) -> None:
        now = time.monotonic()
        self._start_time = min(self._start_time, now)
        number = self._received_count
        self._received_count += 1
        if number % self._frame_step:
            return
        elapsed = now - self._start_time
        image = AvFrameImage.from_frame(frame, stream)
        with self._condition:
            self._latest = VideoFrame(number, elapsed, image, elapsed / self._duration)
            self._condition.notify()
