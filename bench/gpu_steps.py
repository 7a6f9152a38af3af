"""The steps of `gpu.py`. On a GPU each has its own process. Each yields results as they come."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from psgcnet.bench import loss, throughput, train_step
from psgcnet.bench.backends import compare_runners
from psgcnet.bench.inference_baselines import EagerRunner, PlainEngineRunner
from psgcnet.bench.pipeline import measure_overhead
from psgcnet.data.synthetic import write_synthetic_dataset
from psgcnet.export.pipeline import Target, export
from psgcnet.extras import find_optional
from psgcnet.inference.counter import Counter
from psgcnet.media.video import write_video
from psgcnet.model.checkpoint import Checkpoint, save_checkpoint
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet
from psgcnet.runtime import open_runner, resolve_model_path
from psgcnet.runtime.cuda import get_torch_device
from psgcnet.runtime.runner import Runner, describe_runner
from psgcnet.train.settings import Settings

type Results = Iterator[tuple[str, Any]]

_LOSS_CASES = (
    "8 crops of 512, 250 points each",
    "3072x2048, 12,865 points",
    "1024x768, 3,138 points",
)


@dataclass(frozen=True)
class Workspace:
    directory: Path
    rehearse: bool  # tiny inputs, on the CPU
    seconds: float  # for each measurement
    images: Path | None = None  # real JPEGs, instead of synthetic ones

    @property
    def device(self) -> torch.device:
        return get_torch_device("cpu" if self.rehearse else "cuda")

    @property
    def frame_size(self) -> tuple[int, int]:
        return (96, 64) if self.rehearse else (1920, 1080)

    def get_checkpoint(self, model: str) -> Path:
        if model == "crowd":
            return resolve_model_path(model, ".pth")
        return self.directory / f"{model}.pth"

    def open_runners(self, model: str) -> dict[str, Runner]:
        runners = {"checkpoint": open_runner(self.get_checkpoint(model), str(self.device))}
        plan_path = self.directory / f"{model}.plan"
        if plan_path.exists() and not self.rehearse:
            runners["engine"] = open_runner(plan_path)
        return runners


def write_inputs(workspace: Workspace) -> Results:
    directory = workspace.directory
    training_size = (64, 64) if workspace.rehearse else (1024, 768)
    write_synthetic_dataset(directory / "dataset", 12, training_size, 250)
    if workspace.images is None:
        write_synthetic_dataset(directory / "jpegs", 4, workspace.frame_size)
    else:
        shutil.copytree(workspace.images, directory / "jpegs")
    if find_optional("video"):
        with (
            Image.open(min((directory / "jpegs").glob("*.jpg"))) as image,
            write_video(directory / "video.mp4") as add_frame,
        ):
            for index in range(3 if workspace.rehearse else 150):  # a panning camera
                add_frame(Image.fromarray(np.roll(np.asarray(image), 2 * index, 1)), index / 30)

    # The paper's network, untrained. This initialization keeps its activations at a realistic size.
    torch.manual_seed(0)
    network = PSGCNet("alexnet" if workspace.rehearse else "vgg19").eval()
    for module in network.backbone.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    save_checkpoint(directory / "paper.pth", Checkpoint(network, Metadata(network.architecture)))
    yield "images", "synthetic" if workspace.images is None else "real"


def build_engine(workspace: Workspace, model: str) -> Results:
    """It also fills the caches of Triton and TensorRT, so that the timed steps start quickly."""
    if find_optional("tensorrt"):
        target = Target(size=workspace.frame_size, fixed=workspace.rehearse)
        export(workspace.get_checkpoint(model), workspace.directory / model, target)
    frames = throughput.generate_frames(workspace.frame_size)
    for name, runner in workspace.open_runners(model).items():
        for _ in range(throughput.get_warmup_calls(runner)):
            runner(frames)
        yield name, describe_runner(runner)


def measure_loss(workspace: Workspace) -> Results:
    baselines = loss.create_baselines()
    cases = [case for case in loss.generate_cases() if case.name in _LOSS_CASES]
    if workspace.rehearse:
        del baselines["compiled"]  # its C++ build takes a minute
        cases = [loss.Case(case.name, (64, 64), [case.points[0][:9] % 64]) for case in cases]
    for case in cases:
        yield case.name, loss.measure_case(case, baselines, workspace.device, workspace.seconds / 3)


def measure_training(workspace: Workspace, backbone: str, crop: str, variant: str) -> Results:
    settings = Settings(
        backbone="alexnet" if workspace.rehearse else backbone,
        crop=32 if workspace.rehearse else int(crop),
        batch=2 if workspace.rehearse else 8,
        weights="random",
        scale=1.0,
        device=str(workspace.device),
    )
    data = workspace.directory / "dataset"
    yield variant, train_step.measure_variant(variant, data, settings, workspace.seconds)
    if variant == "ours":
        side = 64 if workspace.rehearse else 8192
        yield "matmul_tflops", train_step.measure_matmul_rate(workspace.device, side)


def measure_inference(workspace: Workspace, model: str) -> Results:
    frames = throughput.generate_frames(workspace.frame_size)
    runners = workspace.open_runners(model)
    baselines: dict[str, Runner] = {
        "eager": EagerRunner(workspace.get_checkpoint(model), workspace.device)
    }
    if "engine" in runners:
        baselines["plain engine"] = PlainEngineRunner(workspace.directory / f"{model}.plan")
    seconds = workspace.seconds / 2
    for name, result in compare_runners(baselines | runners, frames, seconds).items():
        if name in runners:
            result["pipelined_fps"] = throughput.measure_pipelined_fps(
                runners[name], frames, seconds
            )
            result["network_fps"] = throughput.measure_network_fps(runners[name], frames, seconds)
        yield name, result


def measure_end_to_end(workspace: Workspace) -> Results:
    sources = {"JPEGs": workspace.directory / "jpegs", "video": workspace.directory / "video.mp4"}
    yield "JPEGs, no network", measure_overhead(sources["JPEGs"], workspace.seconds)
    for model in ("crowd", "paper"):
        runner_name, runner = workspace.open_runners(model).popitem()
        counters = {"": Counter(runner, search_scales=False, decode_on_gpu=False)}
        if runner.torch_device and find_optional("gpu-decode"):
            counters[", TorchCodec"] = Counter(runner, search_scales=False)
        for source_name, path in sources.items():
            for suffix, counter in counters.items() if path.exists() else ():
                result = throughput.measure_end_to_end(counter, path, workspace.seconds)
                yield f"{source_name}, {model} {runner_name}{suffix}", result


STEPS: dict[str, Callable[..., Results]] = {
    "inputs": write_inputs,
    "build": build_engine,
    "loss": measure_loss,
    "training": measure_training,
    "inference": measure_inference,
    "end_to_end": measure_end_to_end,
}
