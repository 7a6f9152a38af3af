from pathlib import Path

import numpy as np
import pytest

from psgcnet.data.records import Sample
from psgcnet.train.validation import select_validation_samples


@pytest.mark.parametrize(
    ("clip_count", "frame_count", "expected_count"),
    [(1, 20, 20), (1, 1000, 50), (7, 30, 42), (20, 30, 100), (100, 30, 300)],
)
def test_few_frames_of_every_clip_are_validated(clip_count, frame_count, expected_count):
    samples = [
        Sample(Path("a"), "a", None, np.zeros((0, 2)), (0, 0, 1, 1), group=f"clip {index}")
        for index in range(clip_count)
        for _ in range(frame_count)
    ]
    selected = select_validation_samples(samples)
    assert len(selected) == expected_count
    assert len({sample.group for sample in selected}) == clip_count
    independent = [Sample(Path("a"), "a", None, np.zeros((0, 2)), (0, 0, 1, 1)) for _ in range(299)]
    assert len(select_validation_samples(independent)) == 299
