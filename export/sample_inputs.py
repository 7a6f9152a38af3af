"""Inputs for verification and INT8 calibration: the user's images, or synthetic ones."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import InputError
from psgcnet.export.engine_builder import OptimizationProfile
from psgcnet.media.files import walk_files
from psgcnet.media.images import is_image, open_image
from psgcnet.media.pixels import pad_symmetric
from psgcnet.model.metadata import Preprocessing
from psgcnet.model.network import PSGCNet
from psgcnet.runtime.runner import HostFrames

_VERIFICATION_IMAGE_COUNT, _CALIBRATION_IMAGE_COUNT = 8, 16
_MAX_SIZE = (1024, 768)
_SYNTHETIC_SIZES = [(512, 384), (333, 275)]  # one that the stride divides, and one that it does not
_OPTIMIZED_SIDE, _TARGET_COUNT = 256, 20
_MAX_ITERATIONS, _STEP_SIZE = 30, 4  # gray levels


class SampleInputs(NamedTuple):
    """Batches of one frame."""

    verification: list[HostFrames]
    calibration: list[HostFrames]
    is_synthetic: bool = False


def select_sample_inputs(
    network: PSGCNet,
    preprocessing: Preprocessing,
    profile: OptimizationProfile,
    check: Path | None,
    calibrate: Path | None,
) -> SampleInputs:
    if not (check or calibrate):
        return SampleInputs(generate_frames(network, profile), [], is_synthetic=True)
    verification, calibration = [], []
    if calibrate:
        image_count = _VERIFICATION_IMAGE_COUNT + _CALIBRATION_IMAGE_COUNT
        frames = _read_center_crops(calibrate, preprocessing, image_count, profile)
        verification, calibration = frames[1::3], frames[::3] + frames[2::3]
        if not verification:
            remedy = "add others, to verify the INT8 model on"
            raise InputError("has only one image", remedy, path=calibrate)
    if check:
        verification = _read_center_crops(check, preprocessing, _VERIFICATION_IMAGE_COUNT, profile)
    return SampleInputs(verification, calibration)


def generate_frames(network: PSGCNet, profile: OptimizationProfile) -> list[HostFrames]:
    """Return synthetic images in which `network` counts objects."""
    batches = []
    sizes = np.clip(_SYNTHETIC_SIZES, profile.min_size, profile.max_size).tolist()
    for seed, size in enumerate(sizes):
        frames = generate_synthetic_image(tuple(size), seed, 150)[0][None].copy()
        corner = frames[:, :_OPTIMIZED_SIDE, :_OPTIMIZED_SIDE]
        corner[...] = _maximize_predicted_count(network, corner)
        batches.append(frames)
    return batches


@torch.enable_grad()
def _maximize_predicted_count(network: PSGCNet, frames: HostFrames) -> HostFrames:
    """Run gradient ascent on the pixels, because any two models agree where both count nothing.

    The last ReLU has no gradient where it is inactive, so a softplus of its input is added.
    """
    pixels = torch.tensor(frames).permute(0, 3, 1, 2).float()
    smooth_features: list[Tensor] = []

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        smooth_features.append(F.softplus(inputs[0].clone()))

    last_relu = list(network.decoder.modules())[-1]
    with last_relu.register_forward_pre_hook(record_input):
        for _ in range(_MAX_ITERATIONS):
            count = network(pixels.requires_grad_() / 255).sum()
            if count >= _TARGET_COUNT:
                break
            objective = count + 1e-3 * network.output(smooth_features.pop()).abs().sum()
            (gradient,) = torch.autograd.grad(objective, pixels)
            pixels = (pixels.detach() + _STEP_SIZE * gradient.sign()).clamp(0, 255)
    return pixels.detach().permute(0, 2, 3, 1).byte().numpy()


def _read_center_crops(
    data: Path, preprocessing: Preprocessing, max_count: int, profile: OptimizationProfile
) -> list[HostFrames]:
    """Read evenly spaced images of a directory, at the model's scale."""
    paths = list(filter(is_image, walk_files(data))) if data.is_dir() else [data]
    if not paths:
        raise InputError("contains no images", "check the directory", path=data)
    max_size = np.clip(_MAX_SIZE, profile.min_size, profile.max_size)
    batches = []
    for index in np.linspace(0, len(paths) - 1, min(max_count, len(paths))).round().astype(int):
        image = open_image(paths[index])
        scales = preprocessing.compute_scales(image.size, image.ground_resolution)
        size = np.clip(np.multiply(image.size, scales), 1, max_size).astype(int)
        corner = np.maximum(image.size - size / scales, 0) // 2
        reader = image.decode(max(scales), preprocessing.white_level)
        patch = reader.read((*corner, *(corner + size / scales)), tuple(size.tolist()))
        batches.append(pad_symmetric(patch.rgb, profile.min_size)[None])
    return batches
