"""Device selection, and the runners that work on a CPU."""

import shutil
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import psgcnet
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.runtime import onnx_runner, open_runner, resolve_model_path
from psgcnet.runtime.devices import choose_gpu_index, describe_device, list_gpus
from psgcnet.runtime.openvino_runner import OpenVinoRunner
from psgcnet.runtime.runner import describe_runner

requires_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="requires OpenVINO")
requires_bf16 = pytest.mark.skipif(
    not (find_spec("openvino") and torch.cpu._is_avx512_bf16_supported()),
    reason="requires OpenVINO, and a processor with BF16",
)


def test_onnx_inference_imports_neither_torch_nor_training(run_python, v1_model_directory):
    code = """
import sys, psgcnet
print(round(psgcnet.load("sheep.onnx", "cpu")("field.png").count))
print(sorted({"torch", "timm", "psgcnet.train", "rasterio", "av"} & set(sys.modules)))
"""
    assert run_python("-c", code, cwd=v1_model_directory).stdout == "20\n[]\n"


@pytest.mark.parametrize("name", ["sheep.pth", "sheep.onnx"])
def test_runner_reports_its_device_and_rejects_unsupported_ones(v1_model_directory, name):
    runner = open_runner(v1_model_directory / name, "cpu")
    assert (runner.device, runner.precision) == ("cpu", "fp32")
    with pytest.raises(RuntimeError, match="cuda:99"):
        open_runner(v1_model_directory / name, "cuda:99")
    with pytest.raises(ValueError, match="int8"):
        open_runner(v1_model_directory / name, "cpu", "int8")


@pytest.mark.parametrize("name", ["sheep.pth", "sheep.onnx"])
def test_submitted_batches_may_be_awaited_in_any_order(v1_model_directory, synthetic_sample, name):
    runner = open_runner(v1_model_directory / name, "cpu")
    frames = [synthetic_sample[0][top : top + 100] for top in (0, 60, 120)]
    pending = [runner.submit([frame]) for frame in frames]
    actual = np.concatenate([batch.result().density for batch in pending[::-1]])
    np.testing.assert_allclose(actual[::-1], runner(np.stack(frames)), atol=1e-5)


def test_gpus_are_listed_from_the_driver(install_gpus):
    install_gpus(("T4", 75), ("RTX 5090", 120))
    assert list_gpus() == (("T4", 75), ("RTX 5090", 120))
    assert list(map(choose_gpu_index, ("auto", "cuda:1", "cpu"))) == [0, 1, None]
    assert describe_device(1) == "cuda:1 (RTX 5090)"


@pytest.mark.gpu
def test_driver_and_torch_list_the_same_gpu():
    major, minor = torch.cuda.get_device_capability(0)
    assert list_gpus()[0] == (torch.cuda.get_device_name(0), 10 * major + minor)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a usable GPU")
@pytest.mark.parametrize("name", ["sheep.pth", "sheep.onnx"])
def test_auto_uses_the_cpu_and_says_so_if_the_gpu_is_unusable(
    run_cli, v1_model_directory, install_gpus, name
):
    install_gpus(("T4", 75))
    arguments = ["count", v1_model_directory / "field.png", "--model", v1_model_directory / name]
    process = run_cli(*arguments)
    assert process.returncode == 0 and process.stdout.split()[0] == "19.9"
    assert "cannot use the GPU" in process.stderr and " on cpu, fp32" in process.stderr
    assert run_cli(*arguments, "--device", "cuda").returncode == 1


def test_onnx_on_a_gpu_disables_tf32_and_reuses_its_input(
    v1_model_directory, onnx_counter, synthetic_sample, install_gpus, monkeypatch
):
    """The session runs on the CPU, but reports the CUDA provider."""
    requested_providers, uploads = [], []
    create_value = onnxruntime.OrtValue.ortvalue_from_numpy

    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, **keywords):
            requested_providers.extend(providers)
            super().__init__(graph, options, ["CPUExecutionProvider"], **keywords)

        def get_providers(self):
            return [onnx_runner.CUDA_PROVIDER]

    def upload(frames, *device):
        uploads.append(device)
        return create_value(frames.copy())

    batches = [synthetic_sample[0][None, top : top + 100] for top in (0, 100)]
    expected = [onnx_counter.runner(batch) for batch in batches]
    install_gpus(("T4", 75))
    bind_output = onnxruntime.IOBinding.bind_output
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [onnx_runner.CUDA_PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", upload)
    monkeypatch.setattr(
        onnxruntime.IOBinding, "bind_output", lambda self, name, *_: bind_output(self, name)
    )

    runner = open_runner(v1_model_directory / "sheep.onnx")
    np.testing.assert_allclose([runner(batch) for batch in batches], expected, atol=1e-3)
    assert requested_providers[0][1]["use_tf32"] == 0
    assert uploads == [("cuda", 0)] and runner.get_batch_size(256, 256) > 1


@pytest.mark.parametrize("precision", [None, pytest.param("bf16", marks=requires_bf16)])
def test_invalid_model_files_are_named(v1_model_directory, tmp_path, precision):
    model_path = v1_model_directory / "sheep.onnx"
    (tmp_path / "truncated.onnx").write_bytes(model_path.read_bytes()[:9999])
    foreign = onnx.load(model_path)
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    shutil.copy(v1_model_directory / "field.png", tmp_path)
    causes = {
        "truncated.onnx": "is truncated",
        "foreign.onnx": "not a psgcnet model",
        "field.png": "not a model",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            open_runner(tmp_path / name, "cpu", precision)


@requires_bf16
def test_bf16_matches_fp32_at_any_size(v1_model_directory, onnx_counter, synthetic_sample):
    counter = psgcnet.load(v1_model_directory / "sheep.onnx", precision="bf16")
    assert describe_runner(counter.runner) == "openvino on cpu, bf16"
    assert counter.runner.metadata == onnx_counter.runner.metadata
    rgb = synthetic_sample[0]
    images = [rgb, rgb[:201, :133], rgb[::-1]]
    for image, result in zip(images, list(counter.count_many(images)), strict=True):
        assert result.count == pytest.approx(onnx_counter(image).count, rel=0.005)


@requires_openvino
@pytest.mark.parametrize("model", ["sheep.onnx", "crowd"])
def test_openvino_counts_images_smaller_than_a_window(v1_model_directory, monkeypatch, model):
    monkeypatch.chdir(v1_model_directory)
    path = resolve_model_path(model, ".onnx")
    frames = generate_synthetic_image((400, 300), 0, 90)[0][None]
    runner, reference = OpenVinoRunner(path, "fp32"), open_runner(path, "cpu")
    for height, width in ((300, 400), (100, 90), (1, 1), (17, 400), (257, 255)):
        crop = frames[:, :height, :width]
        np.testing.assert_allclose(runner(crop), reference(crop), atol=1e-4)


@requires_openvino
def test_openvino_is_imported_without_telemetry(run_python, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("print('telemetry'); raise ImportError")
    code = "import psgcnet.runtime.openvino_runner as m; m.import_openvino().Core(); print('ok')"
    assert run_python("-c", code, cwd=tmp_path).stdout == "ok\n"
    assert "telemetry" in run_python("-c", "import openvino", cwd=tmp_path).stdout
