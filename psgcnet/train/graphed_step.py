"""A whole training step as one CUDA graph, checked against eager mode at each capture."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from psgcnet.errors import summarize_exception
from psgcnet.model.metadata import STRIDE
from psgcnet.runtime import cuda
from psgcnet.train.batches import Batch
from psgcnet.train.optimization import Snapshot, WeightUpdater

_MIN_CAPACITY = 4096  # points
# Mixed precision rounds differently in fused layers, and the L1 loss amplifies that.
_METRIC_TOLERANCE = 0.05
_NORM_TOLERANCE = 0.25
_MIN_COSINE_SIMILARITY = 0.5

logger = logging.getLogger(__name__)

type Step = Callable[[Batch], Tensor]


class GraphedStep:
    """Runs the first of the named `variants` of a step that captures and matches `plain_step`."""

    def __init__(self, plain_step: Step, variants: dict[str, Step], updater: WeightUpdater) -> None:
        self._plain_step = plain_step
        self._variants = dict(variants)
        self._updater = updater
        self._device = updater.network.mean.device
        self._stream = torch.cuda.Stream(self._device)
        self._static_batch: Batch | None = None
        self._replay: Callable[[], Tensor] | None = None

    @property
    def variant_name(self) -> str | None:
        """None after every variant has failed."""
        return next(iter(self._variants), None)

    def invalidate(self) -> None:
        self._replay = None

    def __call__(self, batch: Batch) -> Tensor:
        if not self._variants:
            return self._plain_step(batch)
        static = self._static_batch
        point_count = len(batch.points.points)
        if static is None or point_count > len(static.points.points):
            static = self._static_batch = self._allocate(batch, max(2 * point_count, _MIN_CAPACITY))
            self._replay = None
        static.frames.copy_(batch.frames, non_blocking=True)
        static.points.copy_(batch.points)
        if static.class_targets is not None and batch.class_targets is not None:
            static.class_targets.copy_(batch.class_targets, non_blocking=True)
        assert static.mask is not None
        if batch.mask is None:
            static.mask.fill_(True)
        else:
            static.mask.copy_(batch.mask, non_blocking=True)
        if self._replay is not None:
            return self._replay().clone()

        current_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            metrics = self._capture(static)
        self._stream.synchronize()
        return metrics.clone()

    def _allocate(self, batch: Batch, capacity: int) -> Batch:
        frames = torch.empty(batch.frames.shape, dtype=torch.uint8, device=self._device)
        batch_size, height, width, _ = frames.shape
        mask = frames.new_empty(
            (batch_size, 1, height // STRIDE, width // STRIDE), dtype=torch.bool
        )
        class_targets = None
        if batch.class_targets is not None:
            class_targets = torch.empty_like(batch.class_targets, device=self._device)
        return Batch(frames, batch.points.pad(capacity).to(self._device), mask, 0.0, class_targets)

    def _capture(self, batch: Batch) -> Tensor:
        """Take exactly one step. The trial steps before it are undone."""
        snapshot = Snapshot(self._updater)
        expected_metrics = self._plain_step(batch)
        expected_changes = snapshot.compute_changes()
        for name, step in list(self._variants.items()):
            try:
                snapshot.restore()
                step(batch)  # compiles kernels and tunes cuDNN, which capture forbids
                snapshot.restore()
                with self._updater.allow_capture():
                    replay = cuda.capture_graph(partial(step, batch), self._stream)
                metrics = replay()
                _verify_metrics(metrics, expected_metrics)
                _verify_changes(snapshot.compute_changes(), expected_changes)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's compiler and CUDA have no common error class
                logger.warning("not training with a %s: %s", name, summarize_exception(error))
                del self._variants[name]
            else:
                self._replay = replay
                return metrics
        snapshot.restore()
        return self._plain_step(batch)


def _verify_metrics(actual: Tensor, expected: Tensor) -> None:
    if not torch.allclose(actual, expected, _METRIC_TOLERANCE, _METRIC_TOLERANCE):
        raise ValueError(f"loss and count are {actual.tolist()}, expected {expected.tolist()}")


def _verify_changes(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, change in actual.items():
        norm, expected_norm = float(change.norm()), float(expected[name].norm())
        product = float(change @ expected[name])
        if not (
            abs(norm - expected_norm) <= _NORM_TOLERANCE * expected_norm
            and product >= _MIN_COSINE_SIMILARITY * norm * expected_norm
        ):
            raise ValueError(
                f"the update of the {name} has the norm {norm:.3g}, expected {expected_norm:.3g}, "
                f"and the dot product {product:.3g} with the expected update"
            )
