"""Crop sampling, and its rendering on the host and in the Triton kernel."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from psgcnet.data.records import Sample
from psgcnet.kernels import BayesianLoss
from psgcnet.media.images import open_image
from psgcnet.train.augmentation import CropRenderer
from psgcnet.train.batches import load_host_batches
from psgcnet.train.crop_sampling import Augmentation, CropSampler


def create_sample(source, points):
    image = open_image(source)
    return Sample(Path("a"), "a", image, np.reshape(points, (-1, 2)) * 1.0, (0, 0, *image.size))


def create_noise_sample(size, seed=0):
    random = np.random.default_rng(seed)
    rgb = random.integers(40, 216, size=(size[1], size[0], 3), dtype=np.uint8)
    return create_sample(rgb, random.uniform(0, size, (9, 2)))


@given(st.integers(0, 10**6), st.sampled_from([(64, 64), (96, 48)]), st.floats(0.6, 2))
def test_points_stay_on_their_objects(index, size, scale):
    points = np.array([(20, 16), (100, 30), (60, 70), (140, 80)])
    rgb = np.zeros((100, 160, 3), np.uint8)
    for x, y in points:
        rgb[y - 4 : y + 4, x - 4 : x + 4] = 255
    augmentation = Augmentation(size, zoom=1.25, around_points=1, rotate=True)
    description = CropSampler([create_sample(rgb, points)], [(scale, scale)], augmentation)[index]
    crop = CropRenderer().render(description)

    assert crop.rgb.shape == (size[1], size[0], 3) and len(description.points)
    brightness = crop.rgb[..., 0].astype(float)
    y, x = np.indices(brightness.shape) + 0.5
    is_interior = ((description.points > 13) & (description.points < np.subtract(size, 13))).all(1)
    for point in description.points[is_interior]:
        weights = brightness * (np.abs(x - point[0]) < 11) * (np.abs(y - point[1]) < 11)
        centroid = [np.average(x, weights=weights), np.average(y, weights=weights)]
        assert centroid == pytest.approx(point, abs=0.15)


def test_targets_are_unbiased_at_the_borders():
    grid = [(x, y) for x in range(10, 2000, 20) for y in (0, 20, 40)]
    sample = create_sample(np.zeros((40, 2000, 3), np.uint8), grid)
    sampler = CropSampler([sample], [(1, 1)], Augmentation((48, 48)))
    for index in range(10):
        assert sampler[index].targets.sum() == pytest.approx(3 * 48 / 20)


@pytest.mark.parametrize(("size", "cell_count"), [((1, 1), 1), ((30, 20), 12)])
def test_small_image_is_padded_and_has_unit_targets(size, cell_count):
    sample = create_sample(np.zeros((size[1], size[0], 3), np.uint8), [(0, 0), size, size])
    description = CropSampler([sample], [(1, 1)], Augmentation((64, 64)))[3]
    assert CropRenderer().render(description).mask.sum() == cell_count
    assert description.targets.tolist() == [1, 1, 1]


def test_crop_depends_only_on_index_and_seed():
    samples = [create_noise_sample((200, 150))] * 3

    def create_sampler(seed):
        return CropSampler(samples, [(1, 1)] * 3, Augmentation((64, 64), 1.2), seed=seed)

    sampler = create_sampler(0)
    assert all(sampler[index].box == create_sampler(0)[index].box for index in (40, 3, 17))
    assert sampler[3].box != create_sampler(1)[3].box


def test_cache_is_bounded_and_each_decode_serves_several_crops():
    decoded = []

    class CountingImage:
        size = (50, 40)

        def decode(self, scale, white_level):
            decoded.append(self)
            return open_image(np.zeros((40, 50, 3), np.uint8)).decode()

    box = (0, 0, 50, 40)
    samples = [Sample(Path("a"), "a", CountingImage(), np.empty((0, 2)), box) for _ in range(60)]
    sampler = CropSampler(samples, [(1, 1)] * 60, Augmentation((16, 16)), cache_bytes=10 * 6000)
    renderer = CropRenderer(cache_bytes=10 * 6000)
    for index in range(480):
        renderer.render(sampler[index])
    assert set(decoded) == {sample.image for sample in samples}
    assert 100 <= len(decoded) <= 120  # each image is evicted, and decoded again in cycle 2


def test_crops_come_from_a_raster_larger_than_memory(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    options = {"tiled": True, "sparse_ok": True, "blockxsize": 1024, "blockysize": 1024}
    options |= {"crs": "EPSG:32611", "transform": rasterio.Affine(0.1, 0, 5e5, 0, -0.1, 375e4)}
    path = tmp_path / "a.tif"
    with rasterio.open(path, "w", "GTiff", 200_000, 200_000, 3, dtype="uint8", **options) as file:
        file.write(np.full((3, 400, 400), 99, np.uint8), window=((150_000, 150_400), (800, 1200)))
    sample = create_sample(path, [(1000, 150_200)])
    description = CropSampler([sample], [(1, 1)], Augmentation((64, 64), around_points=1))[0]
    assert (CropRenderer().render(description).rgb == 99).all() and len(description.points) == 1


def assert_device_matches_host(sampler, device, batch_count, capacity=None):
    from psgcnet.train.device_batches import DeviceBatchLoader

    loader = DeviceBatchLoader(sampler, CropRenderer(), device, capacity)
    host_batches = load_host_batches(sampler, CropRenderer(), range(batch_count), 3)
    for actual, expected in zip(loader.load(range(batch_count), 3), host_batches, strict=True):
        difference = (actual.frames.cpu().int() - expected.frames).abs().float()
        # For unequal scales Pillow may resample vertically first, which rounds differently.
        assert difference.max() <= 3 and difference.mean() < 0.3
        expected_mask = torch.ones_like(actual.mask) if expected.mask is None else expected.mask
        assert actual.mask.cpu().equal(expected_mask.cpu())
        torch.testing.assert_close(actual.points.to("cpu"), expected.points, rtol=0, atol=0)
        assert actual.mean_count == expected.mean_count
    return loader


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("scales", "augmentation"),
    [
        ((1, 1), Augmentation((32, 16))),
        ((2.3, 1.1), Augmentation((32, 32), 1.25, 0.5, 0.2, rotate=True)),
        ((0.55, 0.7), Augmentation((16, 32), 1.25, 0.5, 0.4, rotate=True)),
    ],
)
def test_kernel_renders_the_host_crops(accelerator, scales, augmentation):
    samples = [create_noise_sample(size) for size in ((70, 50), (9, 5), (33, 90))]
    sampler = CropSampler(samples, [scales] * 3, augmentation)
    assert assert_device_matches_host(sampler, accelerator, 3).is_kernel_verified


def test_kernel_reads_a_jpeg_that_is_decoded_at_reduced_size(
    accelerator, synthetic_sample, tmp_path
):
    Image.fromarray(synthetic_sample[0][:-3, :-5]).save(tmp_path / "a.jpg")
    sample = create_sample(tmp_path / "a.jpg", synthetic_sample[1][:3] / 2)
    sampler = CropSampler([sample], [(0.3, 0.3)], Augmentation((16, 16), 1.25))
    assert assert_device_matches_host(sampler, accelerator, 1).is_kernel_verified


def test_dataset_may_exceed_the_store_and_contain_nodata(accelerator):
    samples = [create_noise_sample((20 + 3 * index, 20), index) for index in range(6)]
    rgba = np.random.default_rng(0).integers(1, 256, (20, 24, 4), np.uint8)
    rgba[:, 8:, 3] = 0
    samples += [create_sample(Image.fromarray(rgba), [(4, 4)]), create_noise_sample((90, 90))]
    sampler = CropSampler(samples, [(1, 1)] * 8, Augmentation((16, 16), color_jitter=0.2))
    assert assert_device_matches_host(sampler, accelerator, 11, capacity=4000).is_kernel_verified


def test_wrong_kernel_falls_back_to_the_host(accelerator, monkeypatch, caplog):
    monkeypatch.setattr("psgcnet.train.device_batches.CONTRAST_PIVOT", 0)
    augmentation = Augmentation((16, 16), color_jitter=0.5)
    sampler = CropSampler([create_noise_sample((40, 40))], [(1, 1)], augmentation)
    assert assert_device_matches_host(sampler, accelerator, 2).is_kernel_verified is False
    assert "augmenting on the host" in caplog.text


IGNORED_REGION = np.array([(20, 10), (45, 10), (45, 40), (20, 40)], float)


def test_ignored_region_is_masked_in_every_orientation():
    rgb = np.zeros((50, 60, 3), np.uint8)
    rgb[10:40, 20:45] = 255
    sample = replace(create_sample(rgb, []), ignored_regions=[IGNORED_REGION])
    sampler = CropSampler([sample], [(1.2, 0.9)], Augmentation((40, 40), 1.25, rotate=True))
    for index in range(24):
        crop = CropRenderer().render(sampler[index])
        brightness = crop.rgb[..., 0].reshape(5, 8, 5, 8).mean((1, 3))
        assert (brightness > 200).any()
        assert not crop.mask[brightness > 200].any()
        assert crop.mask[brightness < 50].all()


def test_device_masks_ignored_regions(accelerator):
    sample = replace(create_noise_sample((32, 24)), ignored_regions=[IGNORED_REGION])
    sampler = CropSampler([sample], [(1, 1)], Augmentation((16, 16), rotate=True))
    assert any(sampler[index].ignored_cells is not None for index in range(6))
    assert assert_device_matches_host(sampler, accelerator, 2).is_kernel_verified


def test_crop_inside_ignored_region_has_zero_loss_and_gradient():
    region = np.array([(-1, -1), (99, -1), (99, 99), (-1, 99)], float)
    sample = replace(create_sample(np.zeros((40, 40, 3), np.uint8), []), ignored_regions=[region])
    sampler = CropSampler([sample], [(1, 1)], Augmentation((32, 32)))
    (batch,) = load_host_batches(sampler, CropRenderer(), [0], 1)
    density = torch.ones(1, 1, 4, 4, requires_grad=True)
    loss = BayesianLoss()(density, batch.points, mask=batch.mask)
    loss.backward()
    assert loss.item() == 0
    assert not density.grad.any()


@given(st.integers(0, 10**6), st.sampled_from([(64, 64), (96, 48)]))
def test_points_stay_on_their_objects_under_free_rotation(index, size):
    points = np.array([(x, y) for x in range(20, 200, 40) for y in range(20, 200, 40)])
    rgb = np.zeros((200, 200, 3), np.uint8)
    for x, y in points:
        rgb[y - 3 : y + 3, x - 3 : x + 3] = 255
    augmentation = Augmentation(size, rotate=True, max_angle=np.pi / 4)
    sampler = CropSampler([create_sample(rgb, points)], [(1, 1)], augmentation)
    (batch,) = load_host_batches(sampler, CropRenderer(), [index], 1)

    description = sampler[index]
    brightness = batch.frames[0, ..., 0].numpy().astype(float)
    y, x = np.indices(brightness.shape) + 0.5
    for point in description.points[description.targets > 0.8]:
        weights = brightness * (np.hypot(x - point[0], y - point[1]) < 7)
        centroid = [np.average(x, weights=weights), np.average(y, weights=weights)]
        assert centroid == pytest.approx(point, abs=0.15)


@pytest.mark.parametrize("max_angle", [1e-3, np.pi / 4])
@pytest.mark.parametrize("size", [(96, 96), (128, 64)])
def test_rotated_targets_match_the_unmasked_area(size, max_angle):
    grid = [(x, y) for x in range(5, 400, 10) for y in range(5, 400, 10)]
    sample = create_sample(np.zeros((400, 400, 3), np.uint8), grid)
    sampler = CropSampler([sample], [(1, 1)], Augmentation(size, rotate=True, max_angle=max_angle))
    (batch,) = load_host_batches(sampler, CropRenderer(), [0], 40)
    valid_fraction = 1 if batch.mask is None else batch.mask.float().mean().item()
    assert (valid_fraction < 0.9) == (max_angle > 0.1)
    assert batch.mean_count == pytest.approx(valid_fraction * size[0] * size[1] / 100, rel=0.01)


def test_ignored_region_rotates_with_the_crop():
    rgb = np.zeros((64, 64, 3), np.uint8)
    rgb[:, :24] = 255
    region = np.array([(0, 0), (24, 0), (24, 64), (0, 64)], float)
    sample = replace(create_sample(rgb, []), ignored_regions=[region])
    augmentation = Augmentation((64, 64), rotate=True, max_angle=np.pi / 4)
    (batch,) = load_host_batches(
        CropSampler([sample], [(1, 1)], augmentation), CropRenderer(), [0], 24
    )
    brightness = batch.frames[..., 0].reshape(24, 8, 8, 8, 8).float().mean((2, 4))
    assert not batch.mask[:, 0][brightness > 200].any()
    assert batch.mask[:, 0][brightness < 50].float().mean() > 0.8


def test_device_rotates_as_the_host_does(accelerator):
    augmentation = Augmentation((16, 16), rotate=True, max_angle=np.pi / 4)
    sampler = CropSampler([create_noise_sample((32, 24))], [(1, 1)], augmentation)
    assert assert_device_matches_host(sampler, accelerator, 1).is_kernel_verified
