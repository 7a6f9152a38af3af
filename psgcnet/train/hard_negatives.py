"""Hard negative mining: finding the background that a trained model counts as objects."""

from collections.abc import Callable, Sequence

import torch

from psgcnet.count.ignored_regions import exclude_ignored_regions
from psgcnet.count.matching import choose_match_radius
from psgcnet.data.records import Sample
from psgcnet.inference.counter import Counter
from psgcnet.inference.request import CountRequest
from psgcnet.model.checkpoint import Checkpoint
from psgcnet.runtime.torch_runner import create_torch_runner
from psgcnet.train.validation import choose_even_indices

_MAX_IMAGES = 100
# In match radii. A nearer point is a duplicate or a poorly located object, and not background.
_MIN_DISTANCE = 2


def mine_hard_negatives(
    checkpoint: Checkpoint,
    samples: Sequence[Sample],
    device: torch.device,
    on_status: Callable[[str], None] = lambda status: None,
) -> list[list[float]]:
    """Return the false positives in evenly spaced samples, as rows of (sample index, x, y)."""
    from scipy.spatial import KDTree

    network, metadata, _ = checkpoint
    counter = Counter(create_torch_runner(network, metadata, device))
    indices = choose_even_indices(len(samples), _MAX_IMAGES)
    results = counter.count_many(
        CountRequest(samples[index].image, samples[index].box) for index in indices
    )
    rows = []
    for position, (index, result) in enumerate(zip(indices, results, strict=True), 1):
        on_status(f"mining hard negatives, image {position} of {len(indices)}")
        sample = samples[index]
        points = exclude_ignored_regions(result, sample, metadata).points
        distances, _ = KDTree(sample.points).query(points)
        is_background = distances > _MIN_DISTANCE * choose_match_radius(sample)
        rows += [[index, x, y] for x, y in points[is_background].tolist()]
    return rows
