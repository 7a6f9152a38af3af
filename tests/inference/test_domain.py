"""The domain check, the scale search, and the overrides of the model's scale."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import psgcnet
from psgcnet.data.dataset import read_dataset
from psgcnet.data.synthetic import generate_synthetic_image, write_synthetic_dataset
from psgcnet.inference.counter import Counter
from psgcnet.inference.domain import DomainModel
from psgcnet.inference.request import CountRequest
from psgcnet.inference.scale_search import ScaleCache
from psgcnet.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from psgcnet.model.metadata import Preprocessing
from psgcnet.train.domain_statistics import compute_domain_statistics


@pytest.fixture(scope="module")
def checkpoint_path(v1_model_directory, tmp_path_factory):
    """The sheep model, with domain statistics, an interval and a GSD of 0.5 m."""
    directory = tmp_path_factory.mktemp("domain")
    write_synthetic_dataset(directory / "data", 60, (256, 256), 40)
    network, metadata, _ = load_checkpoint(v1_model_directory / "sheep.pth")
    samples = read_dataset(directory / "data").split("all")
    metadata = replace(
        metadata,
        preprocessing=Preprocessing(ground_resolution=0.5),
        validation={"interval": {"width": 1.0, "largest_count": 1000}},
        domain=compute_domain_statistics(network, metadata, samples[:50], samples[50:]),
    )
    save_checkpoint(directory / "model.pth", Checkpoint(network, metadata))
    return directory / "model.pth"


@pytest.fixture(scope="module")
def counter(checkpoint_path):
    return psgcnet.load(checkpoint_path, "cpu")


@given(st.integers(3, 30), st.integers(1, 12))
def test_distance_is_mahalanobis_with_a_shrunk_covariance(image_count, channel_count):
    random = np.random.default_rng(image_count)
    embeddings = random.normal(size=(image_count, channel_count)).cumsum(1)
    covariance = np.atleast_2d(np.cov(embeddings.T, bias=True))
    variances = np.diag(covariance) + 1e-4 * np.diag(covariance).mean()
    offset = random.normal(size=channel_count)
    expected = np.sqrt(
        offset @ np.linalg.solve(0.99 * covariance + 0.01 * np.diag(variances), offset)
    )
    model = DomainModel.from_dict(DomainModel.fit(embeddings).to_dict())
    assert model.compute_distances(embeddings.mean(0) + offset) == pytest.approx(expected, rel=1e-3)


def test_unseen_images_of_the_domain_pass(counter):
    images = (generate_synthetic_image((320, 256), 500 + seed, 25)[0] for seed in range(20))
    results = list(counter.count_many(images))
    assert sum(result.out_of_domain for result in results) <= 1
    assert sum(result.scale == 1 and result.interval is not None for result in results) >= 19


@pytest.mark.parametrize(
    "alter", [lambda rgb: rgb // 4, lambda rgb: rgb[..., [1, 1, 1]], np.invert]
)
def test_other_imagery_is_flagged_and_has_no_interval(counter, synthetic_sample, alter):
    result = counter(alter(synthetic_sample[0]))
    assert (result.out_of_domain, result.interval, result.scale) == (True, None, 1)


def test_enlarged_image_is_counted_at_a_scale_that_fits(counter, synthetic_sample):
    rgb, points = synthetic_sample
    enlarged = Image.fromarray(rgb).resize((1280, 960))
    result = counter(enlarged)
    assert result.out_of_domain is False and result.scale == pytest.approx(0.25, rel=0.25)
    assert result.count == pytest.approx(len(points), rel=0.15)
    assert Counter(counter.runner, scale=1)(enlarged).out_of_domain


def test_frames_of_a_video_share_one_search(counter, synthetic_sample, monkeypatch):
    searches = []
    monkeypatch.setattr(
        "psgcnet.inference.counter.search_scale_factor", lambda *a: searches.append(a) or 0.5
    )
    frame, cache = Image.fromarray(synthetic_sample[0]).resize((640, 480)), ScaleCache()
    results = counter.count_many(CountRequest(frame, scale_cache=cache) for _ in range(3))
    assert [result.scale for result in results] == [0.5] * 3 and len(searches) == 1


def test_georeference_fixes_the_scale(counter, synthetic_sample, write_raster):
    enlarged = np.array(Image.fromarray(synthetic_sample[0]).resize((960, 720)))
    result = counter(write_raster("a.tif", enlarged, step=0.5))
    assert (result.out_of_domain, result.scale) == (True, 1)


@pytest.mark.parametrize(("resolution", "is_flagged"), [(0.6, False), (0.7, True)])
def test_coarser_resolution_than_in_training_is_flagged(checkpoint_path, resolution, is_flagged):
    rgb, _ = generate_synthetic_image((round(640 * resolution), round(640 * resolution)), 3, 30)
    counter = psgcnet.load(checkpoint_path, "cpu", resolution=resolution)
    result = counter(Image.fromarray(rgb).resize((320, 320), Image.Resampling.LANCZOS))
    assert result.domain_distance < 1  # the embedding alone does not show it
    assert (result.out_of_domain, result.interval is None) == (is_flagged, is_flagged)


@pytest.mark.parametrize("override", [{"scale": 0.5}, {"resolution": 0.25}])
def test_scale_and_resolution_override_the_model(checkpoint_path, synthetic_sample, override):
    rgb, points = synthetic_sample
    result = psgcnet.load(checkpoint_path, "cpu", **override)(
        Image.fromarray(rgb).resize((640, 480))
    )
    assert result.scale == 0.5 and result.count == pytest.approx(len(points), rel=0.1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"scale": 0}, "must be from"),
        ({"resolution": 1}, "georeferenced"),
        ({"scale": 1, "resolution": 1}, "exclude"),
    ],
)
def test_invalid_overrides(onnx_counter, override, message):
    with pytest.raises(ValueError, match=message):
        Counter(onnx_counter.runner, **override)


def test_tiled_image_reports_the_affected_fraction(counter, monkeypatch):
    monkeypatch.setattr("psgcnet.inference.tiling._TILE_SIDE", 384)
    monkeypatch.setattr("psgcnet.inference.tiling._MIN_OVERLAP", 0)
    rgb = np.hstack([generate_synthetic_image((384, 256), seed, 30)[0] for seed in range(4)])
    rgb[:, -384:] //= 4
    result = counter(rgb)
    assert (result.out_of_domain, result.out_of_domain_fraction) == (False, 0.25)


def test_blank_image_and_model_without_statistics_have_no_verdict(
    counter, onnx_counter, synthetic_sample
):
    assert counter(np.zeros((200, 200, 3), np.uint8)).out_of_domain is None
    assert onnx_counter(synthetic_sample[0]).out_of_domain is None


@pytest.mark.parametrize("name", ["crowd", "trees"])
def test_backends_agree_on_the_bundled_models_distance(
    accelerator, project_root, synthetic_sample, name
):
    from psgcnet.runtime.openvino_runner import OpenVinoRunner

    stem = project_root / "psgcnet/bundled" / name
    runners = [psgcnet.load(stem.with_suffix(suffix)).runner for suffix in (".onnx", ".pth")]
    if accelerator.type == "cpu":
        pytest.importorskip("openvino")
        runners.append(OpenVinoRunner(stem.with_suffix(".onnx"), "fp32"))
    results = [Counter(runner, scale=1)(synthetic_sample[0][:48, :64]) for runner in runners]
    distances = [result.domain_distance for result in results]
    assert runners[1].precision == "fp16" and distances[0] > 1
    assert distances == pytest.approx([distances[0]] * len(runners), rel=0.02)
