"""Tracking a run: metrics, failure detection, validation and checkpoints."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from psgcnet.data.records import Sample
from psgcnet.errors import NumericalError
from psgcnet.model.checkpoint import Checkpoint, load_checkpoint
from psgcnet.model.metadata import Metadata
from psgcnet.model.network import PSGCNet
from psgcnet.train.baseline import BaselineComparison, compare_with_constant, list_underfit_classes
from psgcnet.train.domain_statistics import choose_image_budget, compute_domain_statistics
from psgcnet.train.optimization import WeightUpdater
from psgcnet.train.run_directory import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    MetricsRow,
    write_checkpoint,
    write_config,
    write_metrics,
)
from psgcnet.train.settings import Settings
from psgcnet.train.validation import (
    calibrate_output_scale,
    compute_validation_metrics,
    is_improvement,
    subsample_evenly,
    sum_class_errors,
)

_MIN_CALIBRATION_IMAGES, _MAX_CALIBRATION_IMAGES = 20, 200
_STEPS_PER_CALIBRATION_IMAGE = 20  # limits calibration to a few percent of a short run
_COLLAPSE_ROW_COUNT = 15
_COLLAPSE_FRACTION = 0.02  # of the true count
_MIN_STEPS_FOR_FAILURE = 100  # a shorter run is a smoke test, and a useless model only a warning

logger = logging.getLogger(__name__)


class RunMonitor:
    def __init__(
        self, directory: Path, updater: WeightUpdater, settings: Settings, metadata: Metadata
    ) -> None:
        """`settings` are saved with the run."""
        self.best_metadata = metadata
        self.rows: list[MetricsRow] = []
        self.validation_count = 0
        self.hard_negatives: list[list[float]] = []  # saved, because `init` may be gone on resume
        self._directory = directory
        self._updater = updater
        self._settings = settings
        self._metadata = metadata
        self._start_time = time.monotonic()

    @property
    def elapsed_minutes(self) -> float:
        """Includes the time before a resume."""
        return (time.monotonic() - self._start_time) / 60

    @property
    def is_finished(self) -> bool:
        return self.validation_count == self._settings.validations

    def restore(self, state: dict[str, Any]) -> None:
        self._updater.load_state_dict(state["trainer"])
        self.rows = state["rows"]
        self.validation_count = state["validated"]
        self.hard_negatives = state.get("hard_negatives", [])
        self.best_metadata = Metadata.from_dict(state["best"], self._directory)
        if self.rows:
            self._start_time = time.monotonic() - 60 * self.rows[-1]["minutes"]

    def record(
        self, metrics: list[torch.Tensor], true_counts: list[float], progress: float
    ) -> None:
        """Append the mean of some steps' metrics, and raise if training has failed."""
        loss, predicted = torch.stack(metrics).mean(0).tolist()
        self.rows.append(
            {
                "step": self._updater.step_count,
                "minutes": self.elapsed_minutes,
                "learning_rate": self._updater.compute_learning_rate(progress),
                "loss": loss,
                "predicted": predicted,
                "true": float(np.mean(true_counts)),
            }
        )
        if not math.isfinite(loss):
            self._abort(
                "the loss is not finite", 'lower `learning_rate`, or use `precision="fp32"`'
            )
        recent_rows = self.rows[-_COLLAPSE_ROW_COUNT:]
        predicted_total = sum(row["predicted"] for row in recent_rows)
        true_total = sum(row["true"] for row in recent_rows)
        has_window = len(recent_rows) == _COLLAPSE_ROW_COUNT
        if has_window and predicted_total < _COLLAPSE_FRACTION * true_total:
            self._abort(
                "the density has collapsed to zero, so the model counts nothing",
                "raise `count_weight` or `scale`",
            )

    def validate_initial_weights(self, validation_samples: Sequence[Sample]) -> None:
        """Save the initial weights as best.pth, if their MAE is under half of the mean count.

        Without that condition, weights that count nothing could win on nearly empty images.
        """
        network = self._updater.ema_network
        metrics = compute_validation_metrics(network, self._metadata, validation_samples)
        self._log_validation(metrics)
        mean_count = np.mean([len(sample.points) for sample in validation_samples])
        if sum_class_errors(metrics) < mean_count / 2:
            self._save_best_checkpoint(network, metrics)
            self.save_last_checkpoint()

    def validate(
        self, training_samples: Sequence[Sample], validation_samples: Sequence[Sample]
    ) -> None:
        """Validate the EMA network, after bias correction.

        Save best.pth if its GAME is the lowest so far, or if `validation_samples` is empty.
        """
        self._require_finite_weights()
        network = self._updater.ema_network
        image_budget = self._updater.step_count // _STEPS_PER_CALIBRATION_IMAGE
        if (
            self._settings.calibrate
            and (self.is_finished or validation_samples)
            and image_budget >= _MIN_CALIBRATION_IMAGES
        ):
            samples = subsample_evenly(training_samples, min(image_budget, _MAX_CALIBRATION_IMAGES))
            network = calibrate_output_scale(network, self._metadata, samples)
        metrics = compute_validation_metrics(network, self._metadata, validation_samples)
        if metrics:
            self.rows[-1] |= {"val_mae": metrics["mae"], "val_bias": metrics["bias"]}
            self._log_validation(metrics)
        best = self.best_metadata.validation
        if not (metrics and best) or is_improvement(metrics, best):
            self._save_best_checkpoint(network, metrics)

    def finalize(
        self, training_samples: Sequence[Sample], validation_samples: Sequence[Sample]
    ) -> None:
        """Add domain statistics to both checkpoints, and raise if best.pth is useless."""
        last_network = self._updater.ema_network
        network, metadata, _ = load_checkpoint(self._directory / BEST_CHECKPOINT)
        network.to(last_network.mean.device)
        budget = choose_image_budget(self._updater.step_count)
        domain = compute_domain_statistics(
            network, metadata, training_samples, validation_samples, budget
        )
        self.best_metadata = replace(metadata, domain=domain)
        write_checkpoint(self._directory / BEST_CHECKPOINT, Checkpoint(network, self.best_metadata))

        # Bias correction changes only the output layer, and so not the embedding.
        if metadata.training["steps"] != self._updater.step_count:
            domain = compute_domain_statistics(
                last_network, self._metadata, training_samples, validation_samples, budget
            )
        self._metadata = replace(self._metadata, domain=domain)
        self.save_last_checkpoint(plot=True)

        comparison = compare_with_constant(network, metadata, training_samples, validation_samples)
        if not comparison.is_model_better:
            self._report_useless_model(comparison)
        if names := list_underfit_classes(metadata, training_samples, validation_samples):
            logger.warning(
                "the counts of %s are no better than a constant; train for more `steps`, or group "
                "similar classes with `labels`",
                ", ".join(names),
            )
        if metadata.training["steps"] == 0:
            logger.warning("training did not lower the error, so best.pth has the initial weights")

    def save_last_checkpoint(self, *, plot: bool = False) -> None:
        """Also write the settings and metrics, and with `plot` their curves."""
        self._require_finite_weights()
        state = {
            "trainer": self._updater.state_dict(),
            "rows": self.rows,
            "validated": self.validation_count,
            "hard_negatives": self.hard_negatives,
            "best": self.best_metadata.to_dict(),
        }
        checkpoint = Checkpoint(self._updater.ema_network, self._create_metadata({}), state)
        write_checkpoint(self._directory / LAST_CHECKPOINT, checkpoint)
        write_config(self._directory, self._settings)
        write_metrics(self._directory, self.rows, plot=plot)

    def _save_best_checkpoint(self, network: PSGCNet, metrics: dict[str, Any]) -> None:
        self.best_metadata = self._create_metadata(metrics)
        write_checkpoint(self._directory / BEST_CHECKPOINT, Checkpoint(network, self.best_metadata))

    def _create_metadata(self, validation: dict[str, Any]) -> Metadata:
        training = self._metadata.training | {"steps": self._updater.step_count}
        return replace(self._metadata, training=training, validation=validation)

    def _log_validation(self, metrics: dict[str, Any]) -> None:
        logger.info(
            "step %d, %.1f min: validation MAE %.2f, bias %+.2f, GAME %.2f",
            self._updater.step_count,
            self.elapsed_minutes,
            metrics["mae"],
            metrics["bias"],
            metrics["game"],
        )
        if classes := metrics.get("classes"):
            errors = (f"{name} {part['mae']:.2f}" for name, part in classes.items())
            logger.info("  MAE by class: %s", ", ".join(errors))

    def _require_finite_weights(self) -> None:
        weights = self._updater.ema_network.state_dict().values()
        if not torch.stack([tensor.isfinite().all() for tensor in weights]).all():
            self._abort("the weights are not finite", "lower `learning_rate`")

    def _report_useless_model(self, comparison: BaselineComparison) -> None:
        if comparison.counts_nothing:
            cause = (
                f"the model counts nothing: {comparison.mean_prediction:.2f} objects per image, "
                f"of {comparison.mean_count:.1f}"
            )
            remedy = "raise `count_weight`, `around_points` or `scale`, or lower `learning_rate`"
        else:
            cause = (
                f"the model is no better than a constant: its MAE is {comparison.mae:.2f}, and "
                f"predicting {comparison.constant:g} for every image gives "
                f"{comparison.constant_mae:.2f}"
            )
            remedy = "train for more `steps`, try another `scale`, or check the labels"
        error = NumericalError(cause, remedy, path=self._directory / BEST_CHECKPOINT)
        if self._updater.step_count >= _MIN_STEPS_FOR_FAILURE:
            raise error
        logger.warning("%s", error)

    def _abort(self, cause: str, remedy: str) -> NoReturn:
        raise NumericalError(
            f"training stopped at step {self._updater.step_count}, because {cause}",
            f"{remedy}. Earlier checkpoints are unchanged",
            path=self._directory,
        )
