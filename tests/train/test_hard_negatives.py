import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from psgcnet.data.dataset import read_dataset
from psgcnet.errors import ParameterError
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.train.crop_sampling import Augmentation, CropSampler
from psgcnet.train.hard_negatives import mine_hard_negatives
from psgcnet.train.loop import train
from psgcnet.train.settings import Settings


@pytest.fixture
def dataset(synthetic_dataset_directory):
    return read_dataset(synthetic_dataset_directory)


def test_only_objects_without_labels_are_mined(dataset, v1_model_directory):
    labeled, other = dataset.split("train")[:2]
    samples = [labeled, other.select_points(np.arange(0))]
    checkpoint = load_checkpoint(v1_model_directory / "sheep.pth")
    rows = np.array(mine_hard_negatives(checkpoint, samples, torch.device("cpu")))
    assert (rows[:, 0] == 1).all()
    assert len(rows) == pytest.approx(len(other.points), abs=3)
    assert np.linalg.norm(rows[:, None, 1:] - other.points, axis=2).min(1).max() < 16


@pytest.mark.parametrize("fraction", [0.3, 1])
def test_fraction_of_crops_contains_a_hard_negative(dataset, fraction):
    samples = dataset.split("train")
    augmentation = Augmentation((32, 32), zoom=1.25, around_points=1, around_negatives=fraction)
    scales = [(1, 1)] * len(samples)
    sampler = CropSampler(samples, scales, augmentation, hard_negatives=[[3, 150, 20]])
    hit_count = 0
    for index in range(400):
        crop = sampler[index]
        left, top, right, bottom = crop.box
        hit_count += (
            crop.sample is samples[3] and left <= 151 <= right + 2 and top <= 21 <= bottom + 2
        )
    assert hit_count / 400 == pytest.approx(fraction, abs=0.06)


def test_run_resumes_exactly_without_the_initial_model(dataset, v1_model_directory, tmp_path):
    def interrupt(row):
        raise KeyboardInterrupt

    def load_output_weight(name):
        return load_checkpoint(tmp_path / name / "last.pth").network.output.weight

    # Without the labels of their right halves, the images have false positives.
    samples = [sample.select_points(sample.points[:, 0] < 80) for sample in dataset.samples]
    dataset = replace(dataset, samples=samples)
    settings = Settings(crop=32, batch=2, steps=12, hard_negatives=0.5, device="cpu")
    with pytest.raises(ParameterError, match="`hard_negatives` requires a trained model"):
        train(dataset, tmp_path / "refused", settings)

    initial_path = shutil.copy(v1_model_directory / "sheep.pth", tmp_path / "initial.pth")
    settings = replace(settings, init=str(initial_path))
    with pytest.raises(ParameterError, match="must be a fraction from 0 to 1, got 30"):
        train(dataset, tmp_path / "refused", replace(settings, hard_negatives=30))
    statuses = []
    train(dataset, tmp_path / "whole", settings, on_progress=lambda _, text: statuses.append(text))
    assert statuses[0].startswith("mining hard negatives, image 1 of")
    train(dataset, tmp_path / "plain", replace(settings, hard_negatives=0))
    assert not torch.equal(load_output_weight("plain"), load_output_weight("whole"))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("psgcnet.train.loop._SAVE_INTERVAL_SECONDS", 0)
        train(dataset, tmp_path / "resumed", settings, on_metrics=interrupt)
    initial_path.unlink()
    train(dataset, tmp_path / "resumed", settings, resume=True)
    assert torch.equal(load_output_weight("resumed"), load_output_weight("whole"))
