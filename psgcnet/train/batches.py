"""Batches of crops, rendered on host threads ahead of the training step."""

from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psgcnet.kernels import PackedPoints
from psgcnet.parallel import get_core_count, map_in_threads
from psgcnet.train.augmentation import CropRenderer
from psgcnet.train.class_loss import render_class_targets
from psgcnet.train.crop_sampling import CropDescription, CropSampler
from psgcnet.train.rotation import rotate_crops

_MAX_THREADS = 8


class Batch(NamedTuple):
    frames: Tensor  # (B, H, W, 3), uint8
    points: PackedPoints  # with targets
    mask: Tensor | None  # (B, 1, H / 8, W / 8); may be None if every cell is valid
    mean_count: float  # the mean of the crops' summed targets
    class_targets: Tensor | None = None  # (B, C, H / 8, W / 8); None for one class


def describe_batch(sampler: CropSampler, batch_index: int, size: int) -> list[CropDescription]:
    return [sampler[batch_index * size + position] for position in range(size)]


def pack_targets(
    descriptions: Sequence[CropDescription],
) -> tuple[PackedPoints, float, Tensor | None]:
    """Return the `points`, `mean_count` and `class_targets` of a Batch."""
    points = PackedPoints.from_lists(
        [torch.from_numpy(description.points) for description in descriptions],
        [torch.from_numpy(description.targets) for description in descriptions],
    )
    total = sum(float(description.targets.sum()) for description in descriptions)
    return points, total / len(descriptions), render_class_targets(descriptions)


def render_batch(renderer: CropRenderer, descriptions: Sequence[CropDescription]) -> Batch:
    crops = [renderer.render(description) for description in descriptions]
    frames = torch.from_numpy(np.stack([crop.rgb for crop in crops]))
    mask = torch.from_numpy(np.stack([crop.mask for crop in crops])[:, None])
    frames, mask = rotate_crops(frames, mask, descriptions)
    points, mean_count, class_targets = pack_targets(descriptions)
    return Batch(frames, points, None if mask.all() else mask, mean_count, class_targets)


def load_host_batches(
    sampler: CropSampler, renderer: CropRenderer, batch_indices: Iterable[int], batch_size: int
) -> Generator[Batch, None, None]:
    def load_batch(batch_index: int) -> Batch:
        return render_batch(renderer, describe_batch(sampler, batch_index, batch_size))

    thread_count = max(min(get_core_count() // 2, _MAX_THREADS), 1)
    return map_in_threads(load_batch, batch_indices, thread_count)
