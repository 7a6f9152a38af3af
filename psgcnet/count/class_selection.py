"""Selecting the classes on which to evaluate a model."""

import logging
from collections.abc import Sequence

from psgcnet.data.dataset import Dataset
from psgcnet.errors import ParameterError
from psgcnet.media.files import normalize_name
from psgcnet.model.metadata import UNNAMED_CLASS, Metadata

logger = logging.getLogger(__name__)


def select_model_classes(
    dataset: Dataset, metadata: Metadata, labels: Sequence[str] = ()
) -> tuple[Dataset, list[str]]:
    """Return `dataset` with the classes that the model counts, and the model's classes to score.

    `labels` name classes of a model that has several, and otherwise classes of the dataset.
    """
    dataset_classes = {normalize_name(name): name for name in dataset.classes}

    def find_members(name: str) -> list[str]:
        aliases = [] if list(metadata.classes) == [UNNAMED_CLASS] else [name]
        keys = map(normalize_name, [*aliases, *metadata.classes[name]])
        return [dataset_classes[key] for key in keys if key in dataset_classes]

    if len(metadata.classes) == 1:
        (name,) = metadata.classes
        if not labels or list(map(normalize_name, labels)) == [normalize_name(name)]:
            labels = find_members(name) or labels
        return dataset.select_classes(labels), [name]

    model_classes = {normalize_name(name): name for name in metadata.classes}
    for label in labels:
        if normalize_name(label) not in model_classes:
            remedy = f"its classes are: {', '.join(metadata.classes)}"
            raise ParameterError(f"the model has no class {label!r}", remedy)
    names = list(dict.fromkeys(model_classes[normalize_name(label)] for label in labels))
    names = names or list(metadata.classes)
    members = [member for name in names for member in find_members(name)]
    absent_names = [name for name in names if not find_members(name)]
    if members and absent_names:
        logger.warning(
            "the dataset has no %s, so those predictions are errors; select classes with `labels`",
            ", ".join(absent_names),
        )
    elif absent_names:
        logger.warning(
            "no class of the dataset is named %s, so only the total is meaningful",
            " or ".join(absent_names),
        )
    return dataset.select_classes(members), names
