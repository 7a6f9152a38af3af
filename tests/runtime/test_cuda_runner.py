"""The GPU runner for checkpoints: first-use checks, CUDA graphs and asynchronous calls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from psgcnet import PSGCNet
from psgcnet.data.synthetic import generate_synthetic_image
from psgcnet.inference.counter import Counter
from psgcnet.model.backbones import BACKBONES
from psgcnet.model.checkpoint import load_checkpoint
from psgcnet.model.inference_model import InferenceModel
from psgcnet.runtime import cuda, cuda_runner
from psgcnet.runtime.runner import describe_runner
from psgcnet.runtime.torch_runner import create_torch_runner


@pytest.fixture
def checkpoint(v1_model_directory):
    return load_checkpoint(v1_model_directory / "sheep.pth")


def list_crops(rgb, count, height=40):
    return [rgb[None, 20 * index : 20 * index + height, 90:154] for index in range(count)]


def test_default_is_fp16_with_fusion_and_graphs(
    accelerator, checkpoint, onnx_counter, synthetic_sample
):
    runner = create_torch_runner(*checkpoint[:2], accelerator)
    batches = list_crops(synthetic_sample[0], 5)
    pending = [runner.submit(batch) for batch in batches]
    for batch, outputs in zip(batches, pending, strict=True):
        np.testing.assert_allclose(outputs.result().density, onnx_counter.runner(batch), atol=0.005)
    assert describe_runner(runner).endswith("fp16, fused convolutions, CUDA graphs")


def test_graphs_are_captured_for_recurring_shapes_in_a_bounded_cache(
    accelerator, checkpoint, onnx_counter, synthetic_sample, monkeypatch
):
    monkeypatch.setattr(cuda_runner, "_MAX_GRAPHS", 2)
    captures = []
    capture_graph = cuda.capture_graph
    monkeypatch.setattr(cuda, "capture_graph", lambda *a: captures.append(a) or capture_graph(*a))
    runner = create_torch_runner(*checkpoint[:2], accelerator, "fp32")
    for height, call_count, capture_count in [
        (40, 5, 1),
        (8, 2, 1),
        (48, 4, 2),
        (56, 4, 3),
        (48, 2, 3),
        (40, 4, 4),
    ]:
        for batch in list_crops(synthetic_sample[0], call_count, height):
            np.testing.assert_allclose(runner(batch), onnx_counter.runner(batch), atol=1e-3)
        assert len(captures) == capture_count


def test_threads_get_their_own_results(accelerator, checkpoint, onnx_counter, synthetic_sample):
    counter = Counter(create_torch_runner(*checkpoint[:2], accelerator, "fp32"))
    images = [batch[0] for batch in list_crops(synthetic_sample[0], 10)] * 3
    with ThreadPoolExecutor(4) as executor:
        actual = [result.count for result in executor.map(counter, images)]
    expected = [onnx_counter(image).count for image in images]
    assert actual == pytest.approx(expected, abs=1e-3)
    assert [result.count for result in counter.count_many(images)] == pytest.approx(
        expected, abs=1e-3
    )
    assert "CUDA graphs" in counter.runner.features


def test_graph_that_does_not_match_is_discarded(
    accelerator, checkpoint, onnx_counter, synthetic_sample, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "graph", lambda *arguments, **options: torch.no_grad())
    monkeypatch.setattr(type(torch.cuda.CUDAGraph()), "replay", lambda graph: None)
    runner = create_torch_runner(*checkpoint[:2], accelerator, "fp32")
    for batch in list_crops(synthetic_sample[0], 5):
        np.testing.assert_allclose(runner(batch), onnx_counter.runner(batch), atol=1e-3)
    assert runner.features == () and caplog.text.count("running without CUDA graphs") == 1


def test_failing_fused_kernel_falls_back_to_plain_fp16(
    accelerator, checkpoint, onnx_counter, synthetic_sample, monkeypatch, caplog
):
    def fail_to_compile(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("psgcnet.runtime.fused_layers.apply_epilogue", fail_to_compile)
    runner = create_torch_runner(*checkpoint[:2], accelerator)
    (batch,) = list_crops(synthetic_sample[0], 1)
    np.testing.assert_allclose(runner(batch), onnx_counter.runner(batch), atol=0.005)
    assert describe_runner(runner).endswith("fp16, CUDA graphs") and "C compiler" in caplog.text


def test_network_that_overflows_fp16_runs_in_fp32(
    accelerator, checkpoint, synthetic_sample, caplog
):
    checkpoint.network.decoder[0][1].weight.data *= 1e5
    (batch,) = list_crops(synthetic_sample[0], 1)
    runner = create_torch_runner(*checkpoint[:2], accelerator)
    assert np.isfinite(runner(batch)).all()
    assert runner.precision == "fp32" and "running in FP32" in caplog.text
    with pytest.raises(RuntimeError, match="FP16 is unsafe"):
        create_torch_runner(*checkpoint[:2], accelerator, "fp16")(batch)


@pytest.mark.parametrize("backbone", ["vgg16", "alexnet", "resnet18", "mobilenet"])
def test_fusion_preserves_the_density(accelerator, backbone):
    from psgcnet.runtime.fused_layers import FusedConv2d, create_fused_view

    torch.manual_seed(0)
    model = InferenceModel(PSGCNet(backbone, psm=False, context=32)).to(accelerator)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    fused = create_fused_view(model)
    frames = torch.randint(256, (2, 17, 30, 3), dtype=torch.uint8, device=accelerator)
    with torch.inference_mode(), cuda.disable_tf32():
        torch.testing.assert_close(fused(frames), model(frames), rtol=1e-3, atol=1e-3)
    assert sum(isinstance(module, FusedConv2d) for module in fused.modules()) >= 7


@pytest.mark.parametrize("backbone", BACKBONES)
def test_network_stays_on_its_device_and_never_synchronizes(backbone):
    """Fake and meta tensors have no data, so `.item()` and data-dependent shapes raise."""
    model = InferenceModel(PSGCNet(backbone, context=32), half=True)
    real_state = model.state_dict()
    with FakeTensorMode():
        state = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
            for name, tensor in real_state.items()
        }
        frames = torch.empty(2, 70, 90, 3, dtype=torch.uint8, device="cuda")
        density, _, _ = torch.func.functional_call(model, state, (frames,))
    assert density.is_cuda and density.shape == (2, 9, 12)

    with torch.device("meta"):
        network = PSGCNet(backbone, context=32)
        network(torch.empty(2, 3, 64, 64)).sum().backward()
    assert all(parameter.grad.is_meta for parameter in network.parameters())


@pytest.mark.gpu
def test_fp16_counts_a_bright_4k_frame_as_fp32(checkpoint):
    frames = generate_synthetic_image((3840, 2160), 0, 900)[0][None] // 2 + 127
    half, full = (
        create_torch_runner(*checkpoint[:2], torch.device("cuda", 0), precision)(frames)
        for precision in ("fp16", "fp32")
    )
    assert half.sum() == pytest.approx(full.sum(), rel=0.005, abs=0.5)


@pytest.mark.gpu
def test_overlapped_transfers_never_mix_frames(checkpoint):
    counter = Counter(create_torch_runner(*checkpoint[:2], torch.device("cuda", 0)))
    images = [generate_synthetic_image((1920, 1080), seed, 50 * seed)[0] for seed in range(1, 6)]
    expected = [counter(image).count for image in images]
    actual = [result.count for result in counter.count_many(images * 60)]
    assert actual == pytest.approx(expected * 60, rel=0.002)
    assert counter.runner.features == ("fused convolutions", "CUDA graphs")
