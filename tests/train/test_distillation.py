from dataclasses import replace

import pytest
import torch

from psgcnet.data.dataset import read_dataset
from psgcnet.errors import ParameterError
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.model.network import NetworkOutputs
from psgcnet.train.distillation import compute_distillation_loss
from psgcnet.train.loop import train
from psgcnet.train.settings import Settings

SETTINGS = Settings(
    backbone="mobilenet", weights="random", crop=32, batch=2, steps=12, device="cpu"
)


def test_loss_is_least_at_the_teachers_densities():
    torch.manual_seed(0)
    teacher_density = torch.rand(2, 3, 4, 4)
    density = teacher_density.sum(1, keepdim=True)
    logits = teacher_density.log().requires_grad_()
    compute_distillation_loss(
        NetworkOutputs(density, logits, density), teacher_density, None
    ).backward()
    assert logits.grad.abs().max() < 1e-5

    mask = torch.zeros(2, 1, 4, 4, dtype=torch.bool)
    mask[..., 0] = True
    outputs = NetworkOutputs(density + 0.5, None, density)
    assert compute_distillation_loss(outputs, teacher_density, mask).item() == pytest.approx(2)


def test_run_with_teacher_inherits_its_scale_and_resumes(synthetic_dataset_directory, tmp_path):
    def interrupt(row):
        raise KeyboardInterrupt

    def load_output_weight(name):
        return load_checkpoint(tmp_path / name / "last.pth").network.output.weight

    dataset = read_dataset(synthetic_dataset_directory / "test")
    settings = replace(SETTINGS, teacher="trees")
    metadata = train(dataset, tmp_path / "whole", settings)
    assert (metadata.preprocessing.scale, metadata.training["settings"]["teacher"]) == (2, "trees")
    train(dataset, tmp_path / "plain", replace(SETTINGS, scale=2))
    assert not torch.equal(load_output_weight("plain"), load_output_weight("whole"))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("psgcnet.train.loop._SAVE_INTERVAL_SECONDS", 0)
        train(dataset, tmp_path / "resumed", settings, on_metrics=interrupt)
    with pytest.raises(ParameterError, match="was started with `teacher` trees"):
        train(dataset, tmp_path / "resumed", SETTINGS, resume=True)
    train(dataset, tmp_path / "resumed", settings, resume=True)
    assert torch.equal(load_output_weight("resumed"), load_output_weight("whole"))

    with pytest.raises(ParameterError, match="requires the scale 2, not 1"):
        train(dataset, tmp_path / "other", replace(settings, scale=1))
