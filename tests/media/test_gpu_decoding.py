"""TorchCodec's decoders. Without a GPU, they decode into CPU tensors."""

import numpy as np
import pytest
from PIL import Image

import psgcnet
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.media.gpu_decoding import DeviceImage, GpuDecoder
from psgcnet.media.video import read_frames, write_video

decoders = pytest.importorskip("torchcodec.decoders")


@pytest.fixture
def counter(accelerator, v1_model_directory, caplog):
    caplog.set_level("INFO", "psgcnet")
    return psgcnet.load(v1_model_directory / "sheep.pth", precision="fp32")


@pytest.fixture
def jpeg_paths(tmp_path):
    images = [generate_synthetic_image((200, 128), seed, 9 + seed)[0].copy() for seed in range(11)]
    images[3][:, 64:] = 0  # a blank area, which the host masks
    paths = [tmp_path / f"{index}.jpg" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path, quality=95)
    return paths


@pytest.fixture
def video_path(tmp_path):
    pytest.importorskip("av")
    with write_video(tmp_path / "a.mp4") as add_frame:
        for index in range(20):
            add_frame(
                Image.fromarray(generate_synthetic_image((200, 160), 0, index)[0]), index / 10
            )
    return tmp_path / "a.mp4"


def test_jpegs_count_as_on_the_host(counter, onnx_counter, jpeg_paths, tmp_path, caplog):
    (tmp_path / "truncated.jpg").write_bytes(jpeg_paths[0].read_bytes()[:2000])
    sources = [tmp_path / "truncated.jpg", *jpeg_paths]
    error, *results = counter.count_many(sources, return_exceptions=True)
    expected = [onnx_counter(path).count for path in jpeg_paths]
    assert [result.count for result in results] == pytest.approx(expected, rel=0.02)
    assert results[3].density[:, 16:].sum() == 0 and "truncated.jpg" in str(error)
    assert "Decoding JPEGs with TorchCodec" in caplog.text


def test_wrong_jpeg_decoder_is_replaced_by_the_host(
    counter, onnx_counter, jpeg_paths, monkeypatch, caplog
):
    decode_jpeg = decoders.decode_jpeg
    monkeypatch.setattr(
        decoders, "decode_jpeg", lambda *a, **k: [x // 2 for x in decode_jpeg(*a, **k)]
    )
    expected = [onnx_counter(path).count for path in jpeg_paths]
    assert [result.count for result in counter.count_many(jpeg_paths)] == pytest.approx(
        expected, abs=0.01
    )
    assert caplog.text.count("decoding JPEGs on the CPU") == 1


def assert_same_frames(actual, expected):
    assert [frame.number for frame in actual] == [frame.number for frame in expected]
    assert [frame.time for frame in actual] == pytest.approx([frame.time for frame in expected])
    for first, second in zip(actual, expected, strict=True):
        pixels = [frame.image.decode().patch.rgb.astype(int) for frame in (first, second)]
        assert np.abs(pixels[0] - pixels[1]).mean() < 2


def test_video_frames_match_the_host_even_after_a_failure(accelerator, video_path, monkeypatch):
    try:
        decoders.VideoDecoder(video_path)
    except (RuntimeError, OSError):
        pytest.skip("TorchCodec finds no FFmpeg libraries")
    get_frames_at = decoders.VideoDecoder.get_frames_at

    def fail_after_first_batch(decoder, indices):
        if indices[0] > 0:
            raise RuntimeError("decoder failure")
        return get_frames_at(decoder, indices)

    expected = list(read_frames(video_path, 2))
    frames = list(GpuDecoder(str(accelerator)).read_frames(video_path, 2))
    assert all(isinstance(frame.image, DeviceImage) for frame in frames)
    assert_same_frames(frames, expected)
    monkeypatch.setattr(decoders.VideoDecoder, "get_frames_at", fail_after_first_batch)
    assert_same_frames(list(GpuDecoder(str(accelerator)).read_frames(video_path, 2)), expected)


def test_truncated_video_is_an_error(counter, video_path):
    video_path.write_bytes(video_path.read_bytes()[: video_path.stat().st_size // 2])
    with pytest.raises(ValueError, match="copy it again"):
        list(counter.read_video(video_path))
