"""The training loop: it starts or resumes a run, and schedules validation and checkpoints."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import torch

from psgcnet.count.split_selection import identify_training_images
from psgcnet.data.dataset import Dataset
from psgcnet.data.records import Sample
from psgcnet.errors import DeviceError, InputError, ParameterError
from psgcnet.model.checkpoint import Checkpoint, load_checkpoint
from psgcnet.model.metadata import Metadata
from psgcnet.runtime import resolve_model_path
from psgcnet.runtime.devices import describe_device
from psgcnet.train import run_directory, setup
from psgcnet.train.distillation import Teacher
from psgcnet.train.distributed import DistributedContext, init_distributed
from psgcnet.train.hard_negatives import mine_hard_negatives
from psgcnet.train.monitor import RunMonitor
from psgcnet.train.settings import Settings
from psgcnet.train.tensorboard_log import open_tensorboard_log
from psgcnet.train.trainer import Trainer
from psgcnet.train.validation import select_validation_samples

_LOG_INTERVAL_STEPS = 10  # the loop synchronizes with the device only this often
_SAVE_INTERVAL_SECONDS = 30
_MIN_STEPS_BEFORE_VALIDATION = 50

logger = logging.getLogger(__name__)

type ProgressCallback = Callable[[float, str], None]
type MetricsCallback = Callable[[run_directory.MetricsRow], None]


def train(
    dataset: Dataset,
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    on_progress: ProgressCallback = lambda fraction, status: None,
    on_metrics: MetricsCallback = lambda row: None,
) -> Metadata:
    """Train into the directory `out`, and return the metadata of its best.pth.

    A resumed run uses its stored settings, except for those that describe the hardware.
    `on_metrics` gets each new row of metrics.csv as a dict, in the main process. `tensorboard`
    also logs them in `out`/tensorboard.
    Raises NumericalError if training diverges, or ends no better than a constant prediction.
    """
    directory = Path(out)
    settings = settings or Settings()
    inherits_scale = bool(settings.init or settings.teacher) and settings.scale is None
    teacher_checkpoint = None
    if settings.teacher:
        teacher_checkpoint = load_checkpoint(resolve_model_path(settings.teacher, ".pth"))
    if overwrite and run_directory.is_being_overwritten(directory):
        resume = False  # the interrupted run has no checkpoint yet
    dataset.raise_for_errors()
    samples = dataset.split("train")
    if not any(len(sample.points) for sample in samples):
        raise InputError("has no points to train on", "see 'psgcnet check'", path=dataset.path)
    validation_samples = select_validation_samples(dataset.split("val"))

    with init_distributed(settings.device) as context, ExitStack() as stack:
        if context.is_main_process:
            stack.enter_context(
                run_directory.lock_run_directory(directory, resume=resume, overwrite=overwrite)
            )
        if resume:
            fingerprint = dataset.compute_fingerprint()
            start, settings = run_directory.load_interrupted_run(directory, fingerprint, settings)
        else:
            start, settings = _initialize_run(
                dataset, samples, settings, context.device, teacher_checkpoint
            )
        try:
            teacher = None
            if teacher_checkpoint is not None:
                teacher = Teacher(teacher_checkpoint, start.metadata, context.device)
            trainer = Trainer(start.network, settings, context.device, teacher)
            # An explicit scale would not inherit the GSD of `init`, if the run is repeated.
            saved_settings = replace(settings, scale=None) if inherits_scale else settings
            monitor = RunMonitor(directory, trainer.updater, saved_settings, start.metadata)
            if start.training_state:
                monitor.restore(start.training_state)
            elif settings.hard_negatives:
                monitor.hard_negatives = mine_hard_negatives(
                    start, samples, context.device, partial(on_progress, 0.0)
                )
                logger.info("Found %d hard negatives", len(monitor.hard_negatives))
            loop = TrainingLoop(trainer, monitor, context, samples, validation_samples)
            metrics_callbacks = []
            if context.is_main_process:
                metrics_callbacks.append(on_metrics)
                if tensorboard:
                    log = open_tensorboard_log(
                        directory / "tensorboard", trainer.updater.step_count
                    )
                    metrics_callbacks.append(stack.enter_context(log))
                logger.info(loop.describe())
                if settings.init and validation_samples and not resume:
                    monitor.validate_initial_weights(validation_samples)
            loop.run(start.metadata, on_progress, metrics_callbacks)
            if context.is_main_process:
                monitor.finalize(samples, validation_samples)
        except torch.OutOfMemoryError as error:
            cause = (
                f"{describe_device(context.device.index)} is out of memory with `batch` "
                f"{settings.batch} and `crop` {settings.crop}"
            )
            raise DeviceError(cause, "lower `batch`, or else `crop`") from error
        return monitor.best_metadata


def _initialize_run(
    dataset: Dataset,
    samples: Sequence[Sample],
    settings: Settings,
    device: torch.device,
    teacher: Checkpoint | None,
) -> tuple[Checkpoint, Settings]:
    pretrained = None
    ground_resolution = None
    if settings.init:
        pretrained = load_checkpoint(resolve_model_path(settings.init, ".pth"))
    elif settings.hard_negatives:
        raise ParameterError("`hard_negatives` requires a trained model", "add `init`")
    if reference := pretrained or teacher:
        metadata = reference.metadata
        if settings.scale is None:
            ground_resolution = metadata.preprocessing.ground_resolution
        settings = setup.inherit_scale(settings, metadata.preprocessing)
    settings = setup.resolve_settings(settings, samples, device, pretrained)
    classes = setup.choose_classes(dataset, settings)
    network = setup.create_network(settings, pretrained, list(classes))
    training = {
        "settings": run_directory.serialize_settings(settings),
        "data": dataset.compute_fingerprint(),
        "classes": dataset.counted_classes,
        "fold": dataset.fold,
        **identify_training_images(samples),
    }
    preprocessing = setup.create_preprocessing(settings, samples, ground_resolution)
    if settings.init:
        setup.warn_if_objects_merge(samples, preprocessing)
    metadata = Metadata(network.architecture, preprocessing, training, classes=classes)
    return Checkpoint(network, metadata), settings


@dataclass(frozen=True)
class TrainingLoop:
    trainer: Trainer
    monitor: RunMonitor
    context: DistributedContext
    samples: Sequence[Sample]
    validation_samples: Sequence[Sample]

    def describe(self) -> str:
        trainer, settings = self.trainer, self.trainer.settings
        device = describe_device(trainer.device.index)
        if self.context.world_size > 1:
            device += f" with DDP in {self.context.world_size} processes"
        augmentation = "GPU" if setup.can_augment_on_gpu(trainer.device) else "host"
        return (
            f"Training {settings.backbone} on {device}, {trainer.precision}, "
            f"{trainer.execution_mode}, {augmentation} augmentation, "
            f"{settings.loss} loss ({trainer.loss_backend}), at scale {settings.scale:g}: "
            f"{len(self.samples)} training and {len(self.validation_samples)} validation images, "
            f"from step {trainer.updater.step_count}"
        )

    def run(
        self,
        metadata: Metadata,
        on_progress: ProgressCallback,
        metrics_callbacks: Sequence[MetricsCallback],
    ) -> None:
        trainer, monitor, context = self.trainer, self.monitor, self.context
        first_batch = trainer.updater.step_count * context.world_size + context.rank
        batch_indices = count(first_batch, context.world_size)
        batches = setup.load_batches(
            trainer.settings,
            self.samples,
            metadata.preprocessing,
            trainer.device,
            batch_indices,
            metadata.classes,
            monitor.hard_negatives,
        )

        progress = self._compute_progress()
        last_save_time = time.monotonic()
        with closing(batches):
            while not monitor.is_finished:
                metrics, true_counts = [], []
                for batch in batches:
                    metrics.append(trainer.step(batch, progress))
                    true_counts.append(batch.mean_count)
                    progress = self._compute_progress()
                    if progress == 1 or trainer.updater.step_count % _LOG_INTERVAL_STEPS == 0:
                        break
                monitor.record(metrics, true_counts, progress)
                row = monitor.rows[-1]
                on_progress(progress, f"step {row['step']}, loss {row['loss']:.3g}")

                has_validated = self._validate_if_due(progress)
                if has_validated or time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                    if context.is_main_process:
                        # `finalize` plots the finished run.
                        monitor.save_last_checkpoint(plot=has_validated and not monitor.is_finished)
                    last_save_time = time.monotonic()
                for on_metrics in metrics_callbacks:
                    on_metrics(dict(row))

    def _compute_progress(self) -> float:
        """Return the fraction of the run that is done, by the limit that is nearest."""
        settings = self.trainer.settings
        step_count = self.trainer.updater.step_count
        fractions = [0.0]
        if settings.steps:
            fractions.append(step_count / settings.steps)
        if settings.epochs:
            steps_per_epoch = len(self.samples) / (settings.batch * self.context.world_size)
            fractions.append(step_count / math.ceil(settings.epochs * steps_per_epoch))
        if settings.minutes:
            elapsed_fraction = self.monitor.elapsed_minutes / settings.minutes
            fractions.append(self.context.broadcast_scalar(elapsed_fraction))
        return min(max(fractions), 1.0)

    def _validate_if_due(self, progress: float) -> bool:
        due_count = int(progress * self.trainer.settings.validations)
        is_too_early = self.trainer.updater.step_count < _MIN_STEPS_BEFORE_VALIDATION
        if due_count <= self.monitor.validation_count or (is_too_early and progress < 1):
            return False
        self.monitor.validation_count = due_count
        if self.context.is_main_process:
            self.monitor.validate(self.samples, self.validation_samples)
        return True
