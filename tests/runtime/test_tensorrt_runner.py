"""The engine builder and runner against a test double of TensorRT, which is no hardware test."""

import inspect
import json
import re
import shutil
import sys

import fake_tensorrt
import numpy as np
import onnx
import pytest

import psgcnet
from psgcnet.export import pipeline
from psgcnet.export.pipeline import Target, export
from psgcnet.runtime.tuning_cache import TuningCache

real_tensorrt = pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def export_engine(fake_cuda, install_gpus, v1_model_directory, monkeypatch, tmp_path):
    """Return a function that exports for a GPU with a fake library, and returns that library."""
    monkeypatch.setenv("PSGCNET_CACHE_DIR", str(tmp_path / "cache"))
    stored_graph = v1_model_directory / "sheep.onnx"
    monkeypatch.setattr(pipeline, "export_onnx", lambda *arguments: onnx.load(stored_graph))

    def export_with(library_name, gpu, model=v1_model_directory / "sheep.pth"):
        library = fake_tensorrt.create_fake_module(library_name, real_tensorrt)
        monkeypatch.setitem(sys.modules, library_name, library)
        install_gpus(gpu)
        check = v1_model_directory / "field.png"
        export(model, tmp_path, Target(batch=2), check=check)
        return library

    return export_with


@pytest.mark.parametrize("fake_class", fake_tensorrt.CLASSES)
def test_double_has_the_signatures_of_the_real_module(fake_class):
    real_class = getattr(real_tensorrt, fake_class.__name__)
    for name, member in vars(fake_class).items():
        if name.startswith("_"):
            continue
        real_member = getattr(real_class, name)
        if inspect.isfunction(member):
            signatures = re.findall(rf"{name}\((self: .*)\) ->", real_member.__doc__)
            overloads = [re.findall(r"(\w+): ", signature) for signature in signatures]
            parameters = list(inspect.signature(member).parameters)
            assert parameters in [overload[: len(parameters)] for overload in overloads], name


@pytest.mark.parametrize("library_name", ["tensorrt", "tensorrt_rtx"])
def test_engine_counts_in_batches_with_graphs(
    export_engine, fake_cuda, onnx_counter, synthetic_sample, tmp_path, library_name
):
    library = export_engine(library_name, ("RTX 4090", 89))
    assert library.calls.builds[0]._cleared_flags == [real_tensorrt.BuilderFlag.TF32]
    counter = psgcnet.load(tmp_path / "psgc.plan")
    assert (counter.runner.backend, counter.runner.precision) == (library_name, "fp16")

    rgb = np.tile(synthetic_sample[0], (2, 1, 1))
    images = [rgb[top : top + 256] for top in range(0, 220, 20)]
    actual = [result.count for result in counter.count_many(images)]
    assert actual == pytest.approx([onnx_counter(image).count for image in images], rel=1e-4)
    assert (fake_cuda.capture_count, fake_cuda.replay_count) == (1, 3)
    with pytest.raises(ValueError, match="does not accept 1 frames of 4000x8"):
        counter.runner(np.zeros((1, 8, 4000, 3), np.uint8))


def test_engine_returns_the_embedding(
    export_engine, project_root, synthetic_sample, tmp_path, monkeypatch
):
    graph_path = project_root / "psgcnet/bundled/crowd.onnx"
    monkeypatch.setattr(pipeline, "export_onnx", lambda *arguments: onnx.load(graph_path))
    export_engine("tensorrt", ("H100", 90), "crowd")
    frames = np.tile(synthetic_sample[0], (2, 1, 1))[None]
    expected = psgcnet.load("crowd", "cpu").runner.submit(frames).result().embedding
    runner = psgcnet.load(tmp_path / "psgc.plan").runner
    for _ in range(4):  # with and without a CUDA graph
        np.testing.assert_allclose(runner.submit(frames).result().embedding, expected, atol=1e-5)


def test_timing_cache_is_reused_by_the_next_build(export_engine):
    builds = [export_engine("tensorrt", ("H100", 90)).calls.builds[0] for _ in range(2)]
    assert [build._timing_cache._content for build in builds] == [b"", b"timings"]


def test_rtx_specializes_before_capture_and_reuses_its_kernels(export_engine, tmp_path):
    library = export_engine("tensorrt_rtx", ("RTX 4090", 89))
    runner = psgcnet.load(tmp_path / "psgc.plan").runner
    for _ in range(3):
        runner(np.zeros((1, 256, 256, 3), np.uint8))
    at_export, generic, specialized = library.calls.contexts
    assert (at_export._initial_cache, generic._initial_cache) == (b"", b"kernels")
    assert generic.dynamic_shapes_kernel_specialization_strategy.name == "NONE"
    assert specialized.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


@pytest.mark.parametrize(("gpu", "target"), [(("T4", 75), "SM75"), (("H100", 90), "CURRENT")])
def test_rtx_targets_the_local_gpu(export_engine, gpu, target):
    (build,) = export_engine("tensorrt_rtx", gpu).calls.builds
    assert target in [capability.name for capability in build._targets]


def test_plan_that_cannot_run_gets_one_line(export_engine, install_gpus, run_cli, tmp_path):
    export_engine("tensorrt_rtx", ("T4", 75))
    sidecar = json.loads((tmp_path / "psgc.json").read_text())

    def get_error(gpus=(("T4", 75),), **build):
        install_gpus(*gpus)
        (tmp_path / "psgc.json").write_text(
            json.dumps(sidecar | {"export": sidecar["export"] | build})
        )
        process = run_cli("fps", "--engine", tmp_path / "psgc.plan")
        assert process.returncode == 1 and process.stderr.count("\n") == 1
        return process.stderr

    assert "requires an NVIDIA GPU" in get_error(gpus=())
    assert " 8.6, not " in get_error(version="8.6")
    assert "built for Orin, not T4" in get_error(gpu="Orin")
    assert "H100 is sm 90" in get_error(gpus=[("H100", 90)])
    assert "is not the engine" in get_error(library="antigravity")
    shutil.copy(tmp_path / "psgc.plan", tmp_path / "other.plan")
    assert "other.json: is missing" in run_cli("fps", "--engine", tmp_path / "other.plan").stderr
    (tmp_path / "psgc.plan").write_bytes(b"ftrt")
    assert "truncated" in get_error()


def test_corrupt_tuning_cache_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("PSGCNET_CACHE_DIR", str(tmp_path))
    TuningCache("key").write(b"line\nline")
    assert (TuningCache("key").read(), TuningCache("other").read()) == (b"line\nline", b"")
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert TuningCache("key").read() == b""
