"""Video files: frames as they are displayed, their times, and damage."""

from fractions import Fraction

import numpy as np
import pytest

from psgcnet.errors import InputError
from psgcnet.media.gpu_decoding import GpuDecoder
from psgcnet.media.video import is_video, read_frames

av = pytest.importorskip("av")

FRAME_COUNT = 20
FRAME_RATE = 25
TEXTURE = np.random.default_rng(0).integers(60, size=(64, 96, 3), dtype=np.uint8)
FRAMES = [np.roll(TEXTURE, index, 1) + np.uint8(8 * index) for index in range(FRAME_COUNT)]
B_FRAME_OPTIONS = {"g": "8", "bf": "2", "b_strategy": "0"}


def write_video(path, codec="libx264", options=None, frames=FRAMES, configure=None, edit=None):
    """`configure` takes the stream. `edit` takes the list of packets, and returns those to mux."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FRAME_RATE, options or B_FRAME_OPTIONS)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if codec == "mjpeg":
            stream.codec_context.pix_fmt = "yuvj420p"
        if configure:
            configure(stream)
        packets = [p for rgb in frames for p in stream.encode(av.VideoFrame.from_ndarray(rgb))]
        packets += stream.encode()
        container.mux(edit(packets) if edit else packets)
    return path


def damage_frame(number, intact_fraction=0.0):
    def edit(packets):
        packet = next(packet for packet in packets if packet.pts == number)
        intact_size = max(int(packet.size * intact_fraction), 5)
        packet.update(bytes(packet)[:intact_size].ljust(packet.size, b"\xff"))
        return packets

    return edit


def read_pixels(frame):
    return frame.image.decode().read((0, 0, *frame.image.size), frame.image.size).rgb


def assert_regular_frames(frames, frame_count=FRAME_COUNT):
    assert [frame.number for frame in frames] == list(range(frame_count))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(frame_count) / FRAME_RATE)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.ts", "libx264"),
        ("a.M2TS", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.mkv", "libx264"),
        ("a.mpeg", "mpeg2video"),
        ("a.mpg", "libx264"),
    ],
)
def test_reordered_frames_have_increasing_times(tmp_path, name, codec):
    path = write_video(tmp_path / name, codec)
    frames = list(read_frames(path))
    assert is_video(path)
    assert_regular_frames(frames)
    means = [read_pixels(frame).mean() for frame in frames]
    assert means == sorted(set(means))


def test_dropped_avi_frame_leaves_gap_in_times(tmp_path):
    path = write_video(tmp_path / "a.avi", "mjpeg", {"g": "1"}, edit=lambda p: p[:2] + p[3:5])
    assert [frame.time for frame in read_frames(path)] == pytest.approx([0, 0.04, 0.12, 0.16])


def test_concatenated_transport_streams_continue_in_time(tmp_path):
    path = write_video(tmp_path / "a.ts")
    path.write_bytes(path.read_bytes() * 2)
    frames = list(read_frames(path))
    assert_regular_frames(frames, 2 * FRAME_COUNT)
    assert not any(frame.error for frame in frames)


def test_transport_stream_starts_at_first_key_frame(tmp_path):
    path = write_video(tmp_path / "a.ts", options={"g": "8", "bf": "0"}, edit=lambda p: p[3:])
    frames = list(read_frames(path))
    assert_regular_frames(frames, FRAME_COUNT - 8)
    assert not any(frame.error for frame in frames)


@pytest.mark.parametrize("number", [4, 6, 17, 19])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.mp4", "libx264", None), ("a.ts", "libx264", None), ("a.avi", "mjpeg", {"g": "1"})],
)
def test_damaged_frame_loses_only_itself(tmp_path, name, codec, options, number):
    path = write_video(tmp_path / name, codec, options, edit=damage_frame(number))
    frames = list(read_frames(path))
    assert_regular_frames(frames)
    assert [frame.number for frame in frames if frame.error] == [number]
    assert [frame.number for frame in frames if frame.image is None] == [number]
    assert f"{name}: the frame is damaged" in str(frames[number].error)


def test_frame_with_concealed_errors_is_damaged(tmp_path):
    path = write_video(tmp_path / "a.mp4", edit=damage_frame(0, 0.6))
    assert [frame.number for frame in read_frames(path) if frame.error] == [0]


def test_frames_without_their_key_frame_are_damaged(tmp_path):
    path = write_video(tmp_path / "a.mkv", options={"g": "8", "bf": "0"}, edit=damage_frame(0))
    frames = list(read_frames(path))
    assert_regular_frames(frames)
    assert [frame.number for frame in frames if frame.error] == list(range(8))


def test_frame_step_counts_damaged_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", edit=damage_frame(4))
    frames = list(read_frames(path, 5))
    assert [(frame.number, frame.error) for frame in frames] == [(n, None) for n in (0, 5, 10, 15)]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.avi", "libx264"), ("a.wmv", "wmv2")]
)
@pytest.mark.parametrize("fraction", [0.7, 0.99])
def test_truncated_video_raises_after_its_frames(tmp_path, name, codec, fraction):
    path = write_video(tmp_path / name, codec, {"g": "8"})
    assert_regular_frames(list(read_frames(path)))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    frames = read_frames(path)
    assert next(frames).image is not None
    with pytest.raises(InputError, match=rf"{name}: is truncated after \d+ frames"):
        list(frames)


@pytest.mark.parametrize("container_format", ["matroska", "avi"])
def test_video_without_declared_size_is_complete(tmp_path, container_format):
    class Pipe:
        content = b""

        def write(self, data):
            self.content += data
            return len(data)

    pipe = Pipe()
    with av.open(pipe, "w", container_format) as container:
        stream = container.add_stream("mpeg4", FRAME_RATE)
        for rgb in FRAMES[:3]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(stream.encode())
    (tmp_path / "a.mkv").write_bytes(pipe.content)
    assert_regular_frames(list(read_frames(tmp_path / "a.mkv")), 3)


def create_ramp():
    rows, columns = np.indices((64, 96), np.uint8)
    return np.dstack([rows * 3, columns * 2, np.zeros_like(rows)])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    path = write_video(tmp_path / "a.mp4", frames=[create_ramp()], configure=configure)
    expected = np.rot90(create_ramp(), degrees // 90)
    if is_mirrored:
        expected = expected[:, ::-1]
    assert np.abs(read_pixels(next(read_frames(path))).astype(int) - expected).mean() < 4


def set_pixel_aspect_ratio(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(4, 3)


@pytest.mark.parametrize(("degrees", "expected_shape"), [(0, (64, 128)), (90, (128, 64))])
def test_non_square_pixels_are_stretched(tmp_path, degrees, expected_shape):
    def configure(stream):
        set_pixel_aspect_ratio(stream)
        stream.set_display_rotation(degrees)

    path = write_video(tmp_path / "a.mp4", frames=[create_ramp()], configure=configure)
    rgb = read_pixels(next(read_frames(path)))
    assert rgb.shape[:2] == expected_shape
    assert np.rot90(rgb, -degrees // 90)[32, 64, 1] == pytest.approx(96, abs=5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"configure": set_pixel_aspect_ratio}),
        ("a.mp4", {"configure": lambda stream: stream.set_display_rotation(0, vflip=True)}),
        ("a.avi", {}),
        ("a.ts", {}),
    ],
)
def test_gpu_decoder_leaves_irregular_video_to_cpu(tmp_path, monkeypatch, name, options):
    monkeypatch.delattr(GpuDecoder, "_decode_video")
    path = write_video(tmp_path / name, **options)
    assert_regular_frames(list(GpuDecoder("cpu").read_frames(path)))


@pytest.mark.parametrize("number", [4, 6, 19])
def test_gpu_decoder_reports_same_damaged_frame(tmp_path, number):
    pytest.importorskip("torchcodec")
    path = write_video(tmp_path / "a.mp4", edit=damage_frame(number))
    frames = list(GpuDecoder("cpu").read_frames(path))
    assert_regular_frames(frames)
    assert [frame.number for frame in frames if frame.error] == [number]
