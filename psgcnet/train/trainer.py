"""One training step: forward, loss, backward and update."""

import ctypes
import platform
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from psgcnet.kernels import BayesianLoss, choose_backend
from psgcnet.model.folding import FrozenBatchNormWrapper
from psgcnet.model.metadata import STRIDE
from psgcnet.model.network import NetworkOutputs, PSGCNet
from psgcnet.runtime import cuda
from psgcnet.train.batches import Batch
from psgcnet.train.class_loss import compute_class_loss
from psgcnet.train.distillation import Teacher, compute_distillation_loss
from psgcnet.train.gaussian_loss import GaussianLoss
from psgcnet.train.graphed_step import GraphedStep, Step
from psgcnet.train.optimization import WeightUpdater
from psgcnet.train.settings import Settings
from psgcnet.train.setup import choose_precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # parameters of glibc's mallopt


class Trainer:
    """On one GPU with the Triton loss, each step replays a CUDA graph. Otherwise it is eager."""

    def __init__(
        self,
        network: PSGCNet,
        settings: Settings,
        device: torch.device,
        teacher: Teacher | None = None,
    ) -> None:
        self._teacher = teacher
        self.settings = settings
        self.device = device
        self.precision = choose_precision(settings.precision, device)
        _tune_process(device)

        self.network = network.train()
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.updater = WeightUpdater(network, settings, loss_scaling=self.precision == "fp16")
        self.loss, self.loss_backend = _create_loss(settings, device)

        self._wrappers = [FrozenBatchNormWrapper(network)]
        model: Callable[[Tensor], NetworkOutputs] = self._wrappers[0]
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_distributed:
            model = nn.parallel.DistributedDataParallel(self._wrappers[0])
        if settings.compile:
            model = torch.compile(model, dynamic=False)
        self._eager_step: Step = partial(self._run_step, model)

        # The other losses synchronize with the host. Under DDP, a capture's trial steps would run
        # collectives on one rank only.
        self._graphed_step = None
        if cuda.is_gpu(device) and self.loss_backend == "triton" and not is_distributed:
            self._graphed_step = self._create_graphed_step()

    @property
    def execution_mode(self) -> str:
        graph_name = self._graphed_step.variant_name if self._graphed_step else None
        return graph_name or ("torch.compile" if self.settings.compile else "eager")

    def step(self, batch: Batch, progress: float) -> Tensor:
        """Train on `batch`, at the fraction `progress` of the run, without waiting for the device.

        Returns the loss and the mean predicted count.
        """
        is_frozen = progress >= self.settings.freeze
        if self._graphed_step and is_frozen != self._wrappers[0].frozen:
            self._graphed_step.invalidate()
        for wrapper in self._wrappers:
            wrapper.frozen = is_frozen
        self.updater.begin_step(progress)
        return (self._graphed_step or self._eager_step)(batch)

    def _create_graphed_step(self) -> GraphedStep:
        from psgcnet.runtime.fused_layers import create_fused_view, fuse_convolutions

        plain_step = partial(self._run_step, self._wrappers[0])
        if self.settings.compile:
            variants = {"CUDA graph of torch.compile": self._eager_step}
        else:
            fused_wrapper = create_fused_view(self._wrappers[0])
            fuse_convolutions(fused_wrapper.folded_template)
            self._wrappers.append(fused_wrapper)
            variants = {
                "CUDA graph with fused convolutions": partial(self._run_step, fused_wrapper)
            }
        return GraphedStep(plain_step, variants | {"CUDA graph": plain_step}, self.updater)

    def _run_step(self, model: Callable[[Tensor], NetworkOutputs], batch: Batch) -> Tensor:
        frames = batch.frames.to(self.device, non_blocking=True)
        with torch.autocast(
            self.device.type, DTYPES[self.precision], self.precision != "fp32", cache_enabled=False
        ):
            images = frames.permute(0, 3, 1, 2) / 255
            outputs = model(images)
            teacher_density = self._teacher.predict(images) if self._teacher else None
        density, class_logits, _ = outputs
        loss = self.loss(density, batch.points, mask=batch.mask)
        if teacher_density is not None:
            loss = loss + compute_distillation_loss(outputs, teacher_density, batch.mask)
        if class_logits is not None:
            assert batch.class_targets is not None
            class_loss = compute_class_loss(class_logits, batch.class_targets, batch.mask)
            loss = loss + self.settings.class_weight * class_loss
        self.updater.scaler.scale(loss).backward()
        self.updater.apply_gradients()
        return torch.stack([loss.detach(), density.detach().sum() / len(frames)])


def _create_loss(settings: Settings, device: torch.device) -> tuple[nn.Module, str]:
    """Return the loss and the name of its backend."""
    if not settings.loss.startswith("bayesian"):
        adaptive = settings.loss == "adaptive"
        return GaussianLoss(settings.sigma, adaptive, settings.count_weight), "pytorch"
    backend = choose_backend(settings.loss_backend, device)
    margin = settings.margin if settings.loss == "bayesian+" else None
    return BayesianLoss(settings.sigma, STRIDE, margin, settings.count_weight, backend), backend


def _tune_process(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    elif platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the kernel, and each step would page-fault them in again.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
