"""`Counter.count_many`: batching, order, errors and read-ahead."""

from concurrent.futures import Future
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from psgcnet.inference.counter import Counter
from psgcnet.model.metadata import Architecture, Metadata
from psgcnet.parallel import get_core_count
from psgcnet.runtime.runner import Outputs, Runner


class SamplingRunner(Runner):
    """A cell's density is the red value of its first pixel."""

    backend, device, precision = "test", "cpu", "fp32"

    def __init__(self, batch_size, **export):
        self.metadata = Metadata(Architecture(context=16), export=export)
        self.batch_size = batch_size
        self.batch_sizes = []

    def get_batch_size(self, height, width):
        return self.batch_size

    def submit(self, frames):
        self.batch_sizes.append(len(frames))
        future = Future()
        future.set_result(Outputs(np.stack(frames)[:, ::8, ::8, 0].astype(np.float32)))
        return future


def create_noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("images", [[create_noise(40, 40)] * 28, [create_noise(256, 160)]])
def test_28_tiles_of_one_shape_take_4_batches_of_8(images):
    runner = SamplingRunner(8, max_size=(64, 64))
    assert len(list(Counter(runner).count_many(images))) == len(images)
    assert runner.batch_sizes == [8, 8, 8, 4]


@given(
    st.lists(st.tuples(st.sampled_from([9, 64, 150]), st.sampled_from([20, 99])), max_size=12),
    st.integers(1, 5),
)
def test_each_result_belongs_to_its_source(sizes, batch_size):
    images = [create_noise(*size, seed) for seed, size in enumerate(sizes)]
    runner = SamplingRunner(batch_size, max_size=(64, 64), min_size=(32, 32))
    for image, result in zip(images, Counter(runner).count_many(images), strict=True):
        assert np.array_equal(result.density, image[::8, ::8, 0])
    assert max(runner.batch_sizes, default=0) <= batch_size


def test_bad_source_loses_only_its_own_result(tmp_path):
    image = create_noise(64, 64)
    Image.fromarray(image).save(tmp_path / "truncated.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "truncated.jpg").read_bytes()[:1500])
    sources = [image, tmp_path / "missing.jpg", tmp_path / "truncated.jpg", image]
    counter = Counter(SamplingRunner(8))
    first, missing, truncated, last = counter.count_many(sources, return_exceptions=True)
    assert first.count == last.count == image[::8, ::8, 0].sum()
    assert isinstance(missing, FileNotFoundError) and "truncated.jpg" in str(truncated)

    results = counter.count_many(sources)
    assert next(results).count == first.count
    with pytest.raises(FileNotFoundError, match=r"missing\.jpg"):
        next(results)


@pytest.mark.parametrize("image_count", [0, 1, 5])
def test_error_of_the_iterator_follows_the_preceding_results(image_count):
    def generate_sources():
        yield from [create_noise(8, 8)] * image_count
        raise EOFError

    results = []
    with pytest.raises(EOFError):
        for result in Counter(SamplingRunner(8)).count_many(generate_sources()):
            results.append(result)
    assert len(results) == image_count


def test_read_ahead_is_bounded():
    indices = count()
    results = Counter(SamplingRunner(2)).count_many(create_noise(8 + index, 8) for index in indices)
    next(results)
    results.close()
    assert next(indices) <= 4 * get_core_count() + 16
