"""Rotating rendered crops around their centers, on the host or on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from psgcnet.runtime import cuda
from psgcnet.train.crop_sampling import CropDescription, create_rotation_matrix


def rotate_crops(
    frames: Tensor, mask: Tensor, descriptions: Sequence[CropDescription]
) -> tuple[Tensor, Tensor]:
    """Rotate uint8 `frames` (B, H, W, 3) and the boolean `mask` (B, 1, H / 8, W / 8).

    The corners that a rotation exposes are filled by reflection and masked, as padding is.
    """
    if not any(description.angle for description in descriptions):
        return frames, mask
    # The inverse maps, in coordinates from -1 to 1 along each axis.
    size = np.array(descriptions[0].size)
    matrices = np.zeros((len(descriptions), 2, 3), np.float32)
    matrices[..., :2] = [create_rotation_matrix(-crop.angle) for crop in descriptions]
    matrices[..., :2] *= size / size[:, None]
    transforms = cuda.upload_tensor(torch.from_numpy(matrices), frames.device)

    def resample(maps: Tensor, mode: str, padding: str) -> Tensor:
        grid = functional.affine_grid(transforms, list(maps.shape), align_corners=False)
        return functional.grid_sample(maps.float(), grid, mode, padding, align_corners=False)

    pixels = resample(frames.permute(0, 3, 1, 2), "bicubic", "reflection").round_().clamp_(0, 255)
    frames = pixels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    return frames, resample(mask, "nearest", "zeros").bool()
