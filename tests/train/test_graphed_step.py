"""The CUDA graph of a training step, against eager steps."""

import copy
from dataclasses import replace

import pytest
import torch

from psgcnet import PSGCNet
from psgcnet.data.dataset import read_dataset
from psgcnet.kernels import BayesianLoss, PackedPoints
from psgcnet.model.checkpoint import Checkpoint, load_checkpoint
from psgcnet.model.metadata import Metadata
from psgcnet.runtime import cuda
from psgcnet.train import graphed_step, loop
from psgcnet.train.batches import Batch
from psgcnet.train.distillation import Teacher
from psgcnet.train.loop import train
from psgcnet.train.settings import Settings
from psgcnet.train.setup import create_network
from psgcnet.train.trainer import Trainer

FUSED_MODE = "CUDA graph with fused convolutions"
SETTINGS = Settings(crop=32, batch=2, learning_rate=1e-4, precision="fp32", loss_backend="triton")


def create_batch(point_count, rgb):
    frames = torch.tensor(rgb[point_count : point_count + 64, :32]).reshape(2, 32, 32, 3)
    points = 32 * torch.rand(point_count, 2, generator=torch.Generator().manual_seed(point_count))
    targets = torch.linspace(0.3, 1, point_count)
    packed = PackedPoints.from_lists(points.tensor_split([1]), targets.tensor_split([1]))
    mask = torch.rand(2, 1, 4, 4) < 0.8 if point_count % 2 else None
    return Batch(frames, packed, mask, 0.0)


def create_trainers(network, device, monkeypatch, settings=SETTINGS):
    """Return a trainer that captures graphs, and an eager one with the reference loss."""
    graphed = Trainer(copy.deepcopy(network), settings, device)
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "is_gpu", lambda device: False)
        eager = Trainer(network, replace(settings, loss_backend="reference"), device)
    assert eager.execution_mode == "eager"
    return graphed, eager


def assert_same_steps(trainers, steps, rgb):
    def flatten(network):
        return torch.cat([value.flatten() for value in network.state_dict().values()]).double()

    initial = flatten(trainers[0].network)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for point_count, progress in steps:
            batch = create_batch(point_count, rgb)
            actual, expected = (trainer.step(batch, progress) for trainer in trainers)
            torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.01)
    for name in ("network", "ema_network"):
        networks = [getattr(trainer.updater, name) for trainer in trainers]
        actual, expected = (flatten(network) - initial for network in networks)
        assert (actual - expected).norm() < 0.02 * expected.norm()
        vectors = [torch.cat([part.flatten() for part in net.parameters()]) for net in networks]
        assert (vectors[0] - vectors[1]).abs().mean() < 0.05 * SETTINGS.learning_rate


def test_graph_follows_schedule_freezing_and_point_count(
    accelerator, v1_model_directory, synthetic_sample, monkeypatch
):
    monkeypatch.setattr(graphed_step, "_MIN_CAPACITY", 8)
    captures = []
    capture_graph = cuda.capture_graph
    monkeypatch.setattr(cuda, "capture_graph", lambda *a: captures.append(a) or capture_graph(*a))
    network = load_checkpoint(v1_model_directory / "sheep.pth").network
    trainers = create_trainers(network, accelerator, monkeypatch)
    steps = [(3, 0.0), (8, 0.2), (0, 0.3), (21, 0.4), (5, 0.5), (40, 0.9)]
    assert_same_steps(trainers, steps, synthetic_sample[0])
    assert trainers[0].execution_mode == FUSED_MODE
    assert len(captures) == 3  # the first step, 21 points, and frozen BatchNorm


def test_wrong_fused_layer_falls_back_to_a_plain_graph(
    accelerator, synthetic_sample, monkeypatch, caplog
):
    monkeypatch.setattr(
        "psgcnet.runtime.fused_layers.apply_epilogue", lambda x, bias, *_: -x + bias.sum()
    )
    torch.manual_seed(0)
    trainers = create_trainers(PSGCNet("alexnet", psm=False), accelerator, monkeypatch)
    assert_same_steps(trainers, [(3, 0.1), (4, 0.2)], synthetic_sample[0])
    assert trainers[0].execution_mode == "CUDA graph"
    assert f"not training with a {FUSED_MODE}" in caplog.text


def test_step_that_synchronizes_falls_back_to_eager(
    fake_cuda, synthetic_sample, monkeypatch, caplog
):
    forward = BayesianLoss.forward

    def synchronize_and_forward(self, density, *arguments, **options):
        density.sum().item()
        return forward(self, density, *arguments, **options)

    monkeypatch.setattr(BayesianLoss, "forward", synchronize_and_forward)
    torch.manual_seed(0)
    trainers = create_trainers(PSGCNet("alexnet", psm=False), torch.device("cpu"), monkeypatch)
    assert_same_steps(trainers, [(3, 0.1), (4, 0.2)], synthetic_sample[0])
    assert trainers[0].execution_mode == "eager" and fake_cuda.replay_count == 0
    assert "not permitted when stream is capturing" in caplog.text


def test_step_with_teacher_is_captured(accelerator, synthetic_sample):
    torch.manual_seed(0)
    network = PSGCNet("alexnet", psm=False, head_channels=32)
    metadata = Metadata(network.architecture)
    teacher = Teacher(Checkpoint(network, metadata), metadata, accelerator)
    trainer = Trainer(network, SETTINGS, accelerator, teacher)
    trainer.step(create_batch(3, synthetic_sample[0]), 0.1)
    assert trainer.execution_mode == FUSED_MODE


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("backbone", ["vgg16", "resnet18", "mobilenet"])
def test_mixed_precision_graph_passes_its_check(
    synthetic_dataset_directory, tmp_path, caplog, backbone, precision
):
    settings = Settings(
        backbone=backbone, weights="random", crop=128, steps=40, precision=precision
    )
    train(read_dataset(synthetic_dataset_directory), tmp_path, settings)
    assert [message for message in caplog.messages if "best.pth" not in message] == []


def test_run_with_graph_and_gpu_augmentation_resumes(
    accelerator, synthetic_dataset_directory, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO", "psgcnet")
    monkeypatch.setattr(loop, "_LOG_INTERVAL_STEPS", 1)
    monkeypatch.setattr(loop, "_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("psgcnet.train.monitor.compute_validation_metrics", lambda *arguments: {})
    if accelerator.type == "cpu":  # inference on whole images is slow in Triton's interpreter
        monkeypatch.setattr("psgcnet.train.monitor.RunMonitor.finalize", lambda *arguments: None)
    dataset = read_dataset(synthetic_dataset_directory)
    settings = replace(SETTINGS, backbone="alexnet", psm=False, weights="random", scale=1, steps=3)

    def interrupt(fraction, status):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(dataset, tmp_path / "resumed", settings, on_progress=interrupt)
    train(dataset, tmp_path / "resumed", settings, resume=True)
    assert f"{FUSED_MODE}, GPU augmentation" in caplog.text and "from step 1" in caplog.text
    assert "not training with" not in caplog.text and "on the host" not in caplog.text

    monkeypatch.setattr(cuda, "is_gpu", lambda device: False)
    train(dataset, tmp_path / "eager", replace(settings, loss_backend="reference"))
    actual, expected = (
        torch.cat(
            [
                part.flatten()
                for part in load_checkpoint(tmp_path / name / "last.pth").network.parameters()
            ]
        )
        for name in ("resumed", "eager")
    )
    assert (actual - expected).abs().mean() < 0.05 * settings.learning_rate


def test_out_of_memory_names_the_setting_to_lower(
    run_cli, synthetic_dataset_directory, tmp_path, monkeypatch
):
    def exhaust_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Trainer, "step", exhaust_memory)
    options = ["--backbone", "mobilenet", "--weights", "random", "--batch", 3, "--out", tmp_path]
    process = run_cli("train", synthetic_dataset_directory, *options)
    assert process.returncode == 1
    assert "out of memory with --batch 3 and --crop 256; lower --batch" in process.stderr


def test_graph_follows_class_targets(
    accelerator, v1_model_directory, synthetic_sample, monkeypatch
):
    pretrained = load_checkpoint(v1_model_directory / "sheep.pth")
    network = create_network(Settings(backbone="mobilenet"), pretrained, ["a", "b", "c"])
    trainers = create_trainers(network, accelerator, monkeypatch)
    for scale in (0.1, 2):
        batch = create_batch(3, synthetic_sample[0])
        batch = batch._replace(class_targets=scale * torch.rand(2, 3, 4, 4))
        actual, expected = (trainer.step(batch, 0.1) for trainer in trainers)
        torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.01)
    assert trainers[0].execution_mode == FUSED_MODE
