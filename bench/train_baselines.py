"""Training loops in plain PyTorch, to benchmark against."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise

import torch
from torch.utils.data import DataLoader

from psgcnet.bench.loss_baselines import create_dense_loss
from psgcnet.data.records import Sample
from psgcnet.parallel import get_core_count
from psgcnet.train import setup
from psgcnet.train.augmentation import CropRenderer
from psgcnet.train.batches import Batch, describe_batch, render_batch
from psgcnet.train.settings import Settings
from psgcnet.train.trainer import DTYPES


class _BatchDataset(torch.utils.data.Dataset[Batch]):
    def __init__(
        self, settings: Settings, samples: Sequence[Sample], renderer: CropRenderer
    ) -> None:
        preprocessing = setup.create_preprocessing(settings, samples)
        self._sampler = setup.create_sampler(settings, samples, preprocessing)
        self._renderer = renderer
        self._batch_size = settings.batch

    def __getitem__(self, index: int) -> Batch:
        return render_batch(self._renderer, describe_batch(self._sampler, index, self._batch_size))


def create_papers_step(
    settings: Settings, samples: Sequence[Sample], device: torch.device
) -> Callable[[], None]:
    """Batch size 1, FP32, the dense loss, and a whole image decoded for each crop."""
    settings = replace(settings, batch=1, precision="fp32", zoom=1.0, colour=0.0, around_points=0.0)
    dataset = _BatchDataset(settings, samples, CropRenderer(cache_bytes=0))
    return _create_step(
        settings, map(dataset.__getitem__, count()), device, torch.contiguous_format
    )


def create_plain_step(
    settings: Settings, samples: Sequence[Sample], device: torch.device
) -> Callable[[], None]:
    """Well-tuned PyTorch: mixed precision, channels-last, DataLoader workers, the dense loss.

    Workers cache decoded images and render our crops. It has no EMA and no gradient clipping.
    """
    torch.backends.cudnn.benchmark = True
    loader = DataLoader(
        _BatchDataset(settings, samples, CropRenderer()),
        batch_size=None,
        sampler=range(10**9),
        num_workers=max(get_core_count() * 3 // 4, 1),
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
    )
    return _create_step(settings, iter(loader), device, torch.channels_last)


def _create_step(
    settings: Settings,
    batches: Iterator[Batch],
    device: torch.device,
    memory_format: torch.memory_format,
) -> Callable[[], None]:
    network = setup.create_network(settings).to(device, memory_format=memory_format)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)
    compute_loss = create_dense_loss()
    precision = setup.choose_precision(settings.precision, device)

    def run_step() -> None:
        batch = next(batches)
        images = batch.frames.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255
        with torch.autocast(device.type, DTYPES[precision], precision != "fp32"):
            density = network(images.contiguous(memory_format=memory_format))
        points = batch.points.points.to(device, non_blocking=True)
        offsets = batch.points.offsets.tolist()
        compute_loss(density, [points[start:stop] for start, stop in pairwise(offsets)]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step
