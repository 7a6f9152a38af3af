import json
import shutil
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import psgcnet
from psgcnet import extras
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.errors import DeviceError, OutputExistsError
from psgcnet.export import pipeline
from psgcnet.export.onnx_export import export_onnx
from psgcnet.export.pipeline import Target, export
from psgcnet.export.rewrites import optimize_for_cpu
from psgcnet.hashing import hash_bytes
from psgcnet.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from psgcnet.model.fp16_range import measure_fp16_headroom
from psgcnet.model.inference_model import InferenceModel
from psgcnet.model.metadata import Metadata
from psgcnet.runtime.devices import list_gpus

CAN_BUILD = bool(find_spec("tensorrt_rtx") or (find_spec("tensorrt") and list_gpus()))
requires_tensorrt = pytest.mark.skipif(not CAN_BUILD, reason="TensorRT cannot build here")
FIXED_SIZE = {"fixed": True, "size": (160, 128)}


@pytest.fixture(scope="module")
def exported(run_python, project_root, v1_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    return directory, run_python(
        project_root / "export/to_trt.py", v1_model_directory / "sheep.pth", cwd=directory
    )


def test_the_script_writes_an_fp16_graph_that_counts_as_pytorch(exported, v1_model_directory):
    directory, process = exported
    assert "psgc.onnx: counts differ from PyTorch's by" in process.stderr
    graph = onnx.load(directory / "psgc.onnx")
    onnx.checker.check_model(graph)
    assert [output.name for output in graph.graph.output] == ["density", "count", "embedding"]
    assert graph.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    fp16_weights = [w for w in graph.graph.initializer if w.data_type == onnx.TensorProto.FLOAT16]
    assert sum(np.prod(weights.dims) for weights in fp16_weights) > 1e6
    assert b"site-packages" not in graph.SerializeToString()

    frames = np.stack([generate_synthetic_image((301, 203), seed, 40)[0] for seed in range(3)])
    expected = psgcnet.load(v1_model_directory / "sheep.pth", "cpu").runner(frames).sum((1, 2))
    for requested, resolved in ((None, "fp32"), ("fp16", "fp16")):
        runner = psgcnet.load(directory / "psgc.onnx", "cpu", requested).runner
        assert runner.precision == resolved
        np.testing.assert_allclose(runner(frames).sum((1, 2)), expected, rtol=0.005)


@requires_tensorrt
def test_the_script_builds_a_real_engine(exported):
    directory, process = exported
    assert process.returncode == 0, process.stderr
    build = json.loads((directory / "psgc.json").read_text())["export"]
    assert (build["precision"], build["max_size"]) == ("fp16", [2048, 2048])
    plan = (directory / "psgc.plan").read_bytes()
    assert build["gpu"] or 75 in build["compute_capabilities"]
    assert plan[1:4] == b"trt" and len(plan) > 2e6


@pytest.mark.gpu
@requires_tensorrt
@pytest.mark.parametrize("size", [(333, 275), (90, 70), (2500, 300)])
def test_the_engine_counts_as_pytorch(exported, v1_model_directory, size):
    rgb = generate_synthetic_image(size, 0, 200)[0]
    counter = psgcnet.load(exported[0] / "psgc.plan")
    expected = psgcnet.load(v1_model_directory / "sheep.pth", precision="fp32")(rgb).count
    for result in counter.count_many([rgb] * 5):  # with and without a CUDA graph
        assert result.count == pytest.approx(expected, rel=0.005 if min(size) >= 256 else 0.05)
    assert counter.runner.features == ("CUDA graphs",)


def test_without_tensorrt_the_graph_is_written_and_no_plan(
    run_cli, v1_model_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    process = run_cli(
        "export",
        v1_model_directory / "sheep.pth",
        "--out",
        tmp_path,
        "--fixed",
        "--size",
        "160x128",
    )
    assert process.returncode == 1 and "pip install '.[tensorrt]'" in process.stderr
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["psgc.json", "psgc.onnx"]

    # Other sizes are padded or tiled for a fixed-size graph.
    rgb, points = generate_synthetic_image((400, 100), 0, 30)
    assert psgcnet.load(tmp_path / "psgc.onnx", "cpu")(rgb).count == pytest.approx(
        len(points), rel=0.12
    )


@pytest.mark.parametrize("model", ["sheep.pth", "crowd"])  # crowd counts no synthetic sheep
def test_a_mismatch_fails_and_writes_nothing(v1_model_directory, tmp_path, monkeypatch, model):
    monkeypatch.chdir(v1_model_directory)
    export_onnx = pipeline.export_onnx

    def export_with_drift(network, *arguments):
        network.output.weight.data *= 1.003
        return export_onnx(network, *arguments)

    monkeypatch.setattr(pipeline, "export_onnx", export_with_drift)
    with pytest.raises(ValueError, match=r"over the tolerance of 0\.1%"):
        export(model, tmp_path, Target(format="onnx", **FIXED_SIZE))
    assert list(tmp_path.glob("[!.]*")) == []


@pytest.mark.parametrize("suffix", [".json", ".onnx", ".plan"])
def test_unrelated_file_is_not_overwritten(v1_model_directory, tmp_path, suffix):
    path = tmp_path / f"birds{suffix}"
    path.write_text('{"species": []}')
    with pytest.raises(OutputExistsError, match=path.name):
        export(v1_model_directory / "sheep.pth", tmp_path / "birds")
    assert path.read_text() == '{"species": []}'


def test_new_graph_is_never_beside_an_old_engine(v1_model_directory, tmp_path, monkeypatch):
    def build_graph(network, metadata, *arguments):
        return onnx.load(v1_model_directory / "sheep.onnx"), metadata

    def fail_to_build(*arguments):
        raise DeviceError("the build failed")

    def list_outputs():
        return {path.name: path.read_bytes() for path in tmp_path.glob("psgc.*")}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "select_sample_inputs", Mock())
    monkeypatch.setattr(pipeline, "Verifier", Mock())
    monkeypatch.setattr(pipeline, "open_runner", Mock())
    monkeypatch.setattr(pipeline, "_build_graph", build_graph)
    monkeypatch.setattr(pipeline, "build_engine", fail_to_build)
    checkpoint_path = v1_model_directory / "sheep.pth"

    # These are the files of version 0.1, which have no records.
    shutil.copy(v1_model_directory / "sheep.onnx", "psgc.onnx")
    (tmp_path / "psgc.plan").write_bytes(b"old")
    sidecar = {"format": "psgcnet", "export": {"sha256": hash_bytes(b"old")}}
    (tmp_path / "psgc.json").write_text(json.dumps(sidecar, indent=2))
    expected = list_outputs()
    with pytest.raises(DeviceError):
        export(checkpoint_path)
    assert list_outputs() == expected

    build = {"library": "tensorrt", "version": "1"}
    monkeypatch.setattr(pipeline, "build_engine", lambda *arguments: (b"new", dict(build)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", Mock(side_effect=KeyboardInterrupt))
        export(checkpoint_path)
    assert list(list_outputs()) == ["psgc.onnx"]

    for format in ("engine", "engine", "onnx"):
        export(checkpoint_path, target=Target(format=format))
        assert list_outputs()["psgc.plan"] == b"new"
        assert hash_bytes(b"new").encode() in list_outputs()["psgc.json"]
    export("crowd", target=Target(format="onnx"))
    assert sorted(list_outputs()) == ["psgc.json", "psgc.onnx"]


def test_the_papers_network_exports_at_any_size(tmp_path):
    torch.manual_seed(0)
    network = psgcnet.PSGCNet().eval()
    network.output.weight.data *= 300
    save_checkpoint(tmp_path / "vgg.pth", Checkpoint(network, Metadata(network.architecture)))
    target = Target(
        format="engine" if CAN_BUILD else "onnx",
        min_size=(64, 64),
        size=(96, 80),
        max_size=(96, 96),
    )
    rgb = generate_synthetic_image((75, 131), 0, 9)[0]
    Image.fromarray(rgb).save(tmp_path / "check.png")
    path = export(tmp_path / "vgg.pth", tmp_path, target, check=tmp_path / "check.png")
    assert path.stat().st_size > 5e7
    actual, expected = (
        psgcnet.load(tmp_path / name, "cpu")(rgb) for name in ("psgc.onnx", "vgg.pth")
    )
    assert actual.count == pytest.approx(expected.count, rel=0.005) and actual.count > 1


@pytest.mark.accelerated
def test_int8(v1_model_directory, synthetic_dataset_directory, tmp_path, caplog):
    caplog.set_level("INFO", "psgcnet")
    target = Target(format="engine" if CAN_BUILD else "onnx", precision="int8", **FIXED_SIZE)
    path = export(
        v1_model_directory / "sheep.pth", tmp_path, target, calibrate=synthetic_dataset_directory
    )
    assert "on 8 real images" in caplog.text and path.exists()
    graph = onnx.load(tmp_path / "psgc.onnx").graph
    assert "QuantizeLinear" in {node.op_type for node in graph.node}
    dtypes = {weight.data_type for weight in graph.initializer if np.prod(weight.dims) > 1000}
    float_dtype = onnx.TensorProto.FLOAT16 if CAN_BUILD else onnx.TensorProto.FLOAT
    assert dtypes - {onnx.TensorProto.INT8} == {float_dtype}
    assert psgcnet.load(tmp_path / "psgc.onnx", "cpu").runner.precision == "int8"


def test_a_network_that_would_overflow_fp16_is_refused(v1_model_directory, tmp_path):
    network, metadata, _ = load_checkpoint(v1_model_directory / "sheep.pth")
    network.decoder[0][1].weight.data *= 1e4
    save_checkpoint(tmp_path / "overflow.pth", Checkpoint(network, metadata))
    with pytest.raises(ValueError, match="FP16's maximum"):
        export(tmp_path / "overflow.pth", tmp_path)


def test_no_fp16_node_reduces_over_the_image():
    graph = export_onnx(
        psgcnet.PSGCNet("mobilenet", psm=False), half=True, fixed_size=(64, 64)
    ).graph
    dtypes = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)
    }
    reductions = [node for node in graph.node if node.op_type.startswith(("Reduce", "Global"))]
    assert len(reductions) >= 6
    assert {dtypes[node.input[0]] for node in reductions} == {onnx.TensorProto.FLOAT}


def test_gcm_survives_features_whose_squares_overflow_fp16(v1_model_directory):
    gcm = InferenceModel(
        load_checkpoint(v1_model_directory / "sheep.pth").network, half=True
    ).network.gcm
    features = 900 * torch.rand(1, 128, 135, 240)  # the map of a 4K frame
    ones = torch.ones_like(features)
    torch.testing.assert_close(gcm(ones.half(), features.half()), gcm(ones, features).half())


def test_a_white_4k_frame_has_the_headroom_of_a_small_one(v1_model_directory):
    model = InferenceModel(load_checkpoint(v1_model_directory / "sheep.pth").network)
    headroom = measure_fp16_headroom(
        model, [torch.full((1, 2160, 3840, 3), 255, dtype=torch.uint8)]
    )
    assert headroom > 100 and headroom == pytest.approx(measure_fp16_headroom(model, []), rel=0.05)


@pytest.mark.parametrize(("groups", "side"), [(8, 9), (4, 7), (2, 5), (1, 5)])
def test_the_cpu_rewrite_keeps_a_convolutions_values(groups, side):
    torch.manual_seed(0)
    conv, x = (
        torch.nn.Conv2d(32, 8, side, padding=side // 2, groups=groups),
        torch.rand(2, 32, 9, 7),
    )
    conv.weight.data[0, :3] = 0
    graph = optimize_for_cpu(torch.onnx.export(conv.eval(), (x,), input_names=["x"]).model_proto)
    assert [node.op_type for node in graph.graph.node].count("Conv") == (2 if groups > 1 else 1)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], conv(x).detach(), atol=1e-5)
