"""The benchmarks run and report. No test asserts a speed."""

import json

import numpy as np
import pytest
import torch

from psgcnet.bench import accuracy, loss, loss_baselines, train_step
from psgcnet.kernels import BayesianLoss
from psgcnet.train.settings import Settings


@pytest.mark.parametrize(
    ("name", "backend"), [("sheep.onnx", "onnxruntime"), ("sheep.pth", "pytorch")]
)
def test_fps_script(run_python, project_root, v1_model_directory, name, backend):
    options = ["--size", "160x120", "--seconds", 0, "--batch", 2, "--json", "--device", "cpu"]
    process = run_python(
        project_root / "bench/fps.py", "--engine", v1_model_directory / name, *options
    )
    results = json.loads(process.stdout)
    assert (results["backend"], results["device"], results["precision"]) == (backend, "cpu", "fp32")
    latency = results["latency_ms"]
    assert 0 < latency["p50"] <= latency["p99"] and results["fps"] >= 2000 / latency["p99"] * 0.9
    assert results["end_to_end"]["fps"] > 0 and results["tflops"] > 0


def test_loss_benchmark_checks_agreement_before_timing():
    case = loss.Case("small", (64, 48), [np.array([[5.0, 9], [40, 30]]), np.empty((0, 2))])
    baselines = {
        "dense": loss_baselines.create_dense_loss(),
        "batched": loss_baselines.compute_batched_loss,
    }
    device = torch.device("cpu")
    assert list(loss.measure_case(case, baselines, device, 0)) == ["ours", "dense", "batched"]
    with pytest.raises(RuntimeError, match="wrong gives"):
        loss.measure_case(case, {"wrong": BayesianLoss(sigma=5)}, device, 0)


def test_papers_training_baseline_uses_batch_size_1(synthetic_dataset_directory):
    settings = Settings(backbone="mobilenet", weights="random", crop=32, scale=1, device="cpu")
    result = train_step.measure_variant("papers", synthetic_dataset_directory, settings, 0)
    assert (result["batch"], result["precision"]) == (1, "fp32") and result["crops_per_second"] > 0


def test_accuracy_table_reuses_finished_runs(
    synthetic_dataset_directory, tmp_path, capsys, monkeypatch
):
    recipe = {"weights": "random", "crop": 32, "batch": 2, "scale": 1.0, "device": "cpu"}
    monkeypatch.setattr(accuracy, "get_recipe", lambda name: recipe)
    for _ in range(2):
        accuracy.main(
            synthetic_dataset_directory, tmp_path, ["losses"], [0], backbone="mobilenet", steps=2
        )
        monkeypatch.setattr(accuracy, "train", None)
    first, second = capsys.readouterr().out.split("| 4 images")[1:]
    assert first == second
    variants = [row.split("|")[2].strip() for row in first.splitlines()[2:]]
    assert variants == ["Gaussian", "Bayesian", "Bayesian+"]
