"""Checking that an export gives its checkpoint's counts."""

import logging
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from psgcnet.errors import ParameterError
from psgcnet.export.sample_inputs import SampleInputs
from psgcnet.model.network import PSGCNet
from psgcnet.runtime.runner import HostFrames, Runner, describe_runner

TOLERANCES = {"fp32": 0.001, "fp16": 0.005, "int8": 0.03}
_MIN_REFERENCE_COUNT = 5  # errors of smaller counts are relative to this

logger = logging.getLogger(__name__)


class Verifier:
    """The reference is the network as trained: FP32 on the CPU, with nothing folded."""

    def __init__(self, network: PSGCNet, inputs: SampleInputs, precision: str) -> None:
        self._inputs = inputs
        self._tolerance = TOLERANCES[precision]
        with torch.inference_mode():
            images = (
                torch.tensor(batch).permute(0, 3, 1, 2) / 255 for batch in inputs.verification
            )
            counts = [network(image).sum((0, 2, 3)).tolist() for image in images]
        self._reference_counts = np.array(counts)  # (images, classes)

    def verify(self, runner: Runner, path: Path) -> None:
        """Raise unless `runner` is within the tolerance. `path` is the file's final name."""
        counts = [_count_classes(runner, batch) for batch in self._inputs.verification]
        total_error = np.abs(counts - self._reference_counts).sum()
        error = total_error / np.maximum(self._reference_counts.sum(1), _MIN_REFERENCE_COUNT).sum()
        summary = f"counts differ from PyTorch's by {error:.4%}"
        if not error <= self._tolerance:
            raise ParameterError(
                f"{summary}, over the tolerance of {self._tolerance:.1%}, so it is not written",
                "use a higher `precision`, or `check` it on your images",
                path=path,
            )
        kind = "synthetic" if self._inputs.is_synthetic else "real"
        logger.info(
            "%s: %s on %d %s images (%s)", path, summary, len(counts), kind, describe_runner(runner)
        )


def _count_classes(runner: Runner, frames: HostFrames) -> NDArray[np.float64]:
    return runner.submit(frames).result().get_class_density().sum((0, 2, 3), dtype=np.float64)
