"""Selecting the samples on which to evaluate a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from psgcnet.data.dataset import Dataset
from psgcnet.data.records import Sample
from psgcnet.errors import ParameterError
from psgcnet.inference.counter import Counter

logger = logging.getLogger(__name__)


def identify_training_images(samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return the fields of `Metadata.training` by which `select_split` recognizes `samples`."""
    regions_by_path = {sample.path: sample for sample in samples if _is_region(sample)}
    return {
        "image_keys": [sample.compute_key() for sample in samples],
        "divided_image_keys": [_compute_image_key(sample) for sample in regions_by_path.values()],
    }


def select_split(
    dataset: Dataset, counter: Counter, split: str | None = None
) -> tuple[str, list[Sample]]:
    """Check that `dataset` can evaluate the model, and return a split's name and samples.

    The default is the test split. Without one, it is the validation split if the dataset declares
    one, the samples that training has not seen if it has seen any, and otherwise all samples.
    Training images are included only if `split` is "train" or "all".
    """
    training = counter.runner.metadata.training
    fold = training.get("fold")
    if fold and not dataset.fold and not any(sample.split for sample in dataset.samples):
        raise ParameterError(
            f"the model was trained with fold {fold} as its test split", f"add `fold={fold}`"
        )
    dataset.raise_for_errors()

    name = split or _choose_declared_split(dataset)
    if name is None:
        name, samples = _select_unseen_samples(dataset, training)
    else:
        samples = dataset.split(name)
        if not samples:
            raise ParameterError(
                f"has no {name} images", "choose another `split`, such as all", path=dataset.path
            )
        samples = _check_for_training_images(samples, name, training)
    if not samples:
        raise ParameterError(
            "the model was trained on every image to evaluate, or on copies or neighboring frames",
            'label other images, or measure the training error with `split="all"`',
            path=dataset.path,
        )
    return name, samples


def _choose_declared_split(dataset: Dataset) -> str | None:
    declared_splits = {sample.split for sample in dataset.samples}
    return next((name for name in ("test", "val") if name in declared_splits), None)


def _select_unseen_samples(dataset: Dataset, training: dict[str, Any]) -> tuple[str, list[Sample]]:
    if "image_keys" not in training:
        if training.get("data") == dataset.compute_fingerprint():
            return "val", dataset.split("val")
        logger.info(
            "The model does not list its training images. If they are in this dataset, add %s.",
            '`split="val"`',
        )
        return "all", dataset.split("all")

    # These two splits have the regions into which large images are divided.
    samples = dataset.split("val") + dataset.split("train")
    trained = _find_trained_samples(samples, training)
    if not trained:
        return "all", dataset.split("all")
    # Copies of a single large image are split by region, so their group is on both sides.
    trained_groups = set()
    if len({sample.group for sample in samples}) > 1:
        trained_groups = {sample.group for sample in trained} - {None}
    return "val", [
        sample for sample in samples if sample not in trained and sample.group not in trained_groups
    ]


def _check_for_training_images(
    samples: list[Sample], split: str, training: dict[str, Any]
) -> list[Sample]:
    trained = _find_trained_samples(samples, training)
    if not trained or split == "train":
        return samples
    if split == "all":
        logger.warning(
            "the model was trained on %d of these %d images, so its errors are underestimated",
            len(trained),
            len(samples),
        )
        return samples
    logger.warning(
        "%d of %d %s images are excluded, because the model was trained on them",
        len(trained),
        len(samples),
        split,
    )
    return [sample for sample in samples if sample not in trained]


def _find_trained_samples(samples: Sequence[Sample], training: dict[str, Any]) -> set[Sample]:
    """An image may be whole in training and divided into regions here, or the reverse."""
    trained_keys = set(training.get("image_keys", ()))
    if not trained_keys:
        return set()
    overlapping_keys = trained_keys | set(training["divided_image_keys"])
    return {
        sample
        for sample in samples
        if sample.compute_key() in overlapping_keys
        or (_is_region(sample) and _compute_image_key(sample) in trained_keys)
    }


def _is_region(sample: Sample) -> bool:
    return tuple(sample.box) != (0, 0, *sample.image.size)


def _compute_image_key(sample: Sample) -> str:
    return replace(sample, box=(0, 0, *sample.image.size)).compute_key()
