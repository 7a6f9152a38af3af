"""The entropy of the Bayesian loss's posterior: where the assignment of cells is uncertain."""

import numpy as np
import torch
from PIL import Image

from psgcnet.data.records import Sample
from psgcnet.kernels.packing import convert_to_cell_geometry, pack_points
from psgcnet.kernels.reference import compute_posterior

_MAX_CELLS = 512 * 384
_MAX_PAIRS_PER_BAND = 1 << 22  # (label, cell) pairs; the reference posterior is dense


def draw_entropy_map(sample: Sample, sigma: float, background: float | None) -> Image.Image:
    """Draw Figure 2 of the Bayesian-loss paper, with one pixel per cell. Bright is uncertain.

    `sigma` and `background` are the parameters of `BayesianLoss`.
    """
    from matplotlib import colormaps

    stride = max(float(np.sqrt(np.prod(sample.image.size) / _MAX_CELLS)), 1)
    width, height = np.ceil(np.divide(sample.image.size, stride)).astype(int).tolist()
    density = torch.empty(1, height, width)  # only its shape and device are used
    packed = pack_points(density[None], [torch.from_numpy(sample.points)])
    geometry = convert_to_cell_geometry(
        density, packed, mask=None, sigma=sigma, stride=stride, background=background
    )

    band_rows = max(_MAX_PAIRS_PER_BAND // (width * (len(sample.points) + 1)), 1)
    bands = []
    for top in range(0, height, band_rows):
        shifted = geometry._replace(points=geometry.points - torch.tensor([0, top]))
        posterior = compute_posterior(shifted, 0, min(band_rows, height - top), width)
        bands.append(torch.special.entr(posterior).sum(0))
    entropy = torch.cat(bands).view(height, width).numpy()
    colors = colormaps["inferno"](entropy / max(entropy.max(), 1), bytes=True)
    return Image.fromarray(colors[..., :3])
