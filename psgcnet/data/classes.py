"""Class groups: each names one output of a model, and lists the labeled classes that it counts."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.records import Sample
from psgcnet.errors import ParameterError
from psgcnet.media.files import normalize_name
from psgcnet.model.metadata import UNNAMED_CLASS

_MAX_LISTED_CLASSES = 30


def parse_class_groups(
    selectors: Sequence[str], classes: Collection[str], path: Path
) -> dict[str, list[str]]:
    """Resolve each selector, a class or "NAME=CLASS+CLASS", among `classes`, in any letter case.

    The groups are sorted by name. `path` is the dataset's, for error messages.
    """
    classes_by_key = {normalize_name(name): name for name in classes}

    def find_class(name: str) -> str:
        if normalize_name(name) not in classes_by_key:
            available = ", ".join(sorted(classes)[:_MAX_LISTED_CLASSES]) or "none"
            cause = f"has no class {name!r}"
            raise ParameterError(cause, f"its classes are: {available}", path=path)
        return classes_by_key[normalize_name(name)]

    group_names: dict[str, str] = {}  # by class
    spellings: dict[str, str] = {}
    for selector in selectors:
        name, separator, expression = map(str.strip, selector.partition("="))
        if normalize_name(selector) in classes_by_key or not (name and separator):
            members = [find_class(selector.strip())]
            name = members[0] or UNNAMED_CLASS
        else:
            members = [find_class(member.strip()) for member in expression.split("+")]
        name = spellings.setdefault(normalize_name(name), name)
        for member in members:
            if group_names.setdefault(member, name) != name:
                cause = f"the class {member!r} is in both {group_names[member]!r} and {name!r}"
                raise ParameterError(cause, "give it in one of the `labels`")

    groups: dict[str, list[str]] = {name: [] for name in sorted(group_names.values())}
    for member in sorted(group_names):
        groups[group_names[member]].append(member)
    return groups


def index_classes(sample: Sample, groups: Mapping[str, Sequence[str]]) -> NDArray[np.intp]:
    """Return the index of the group that has, or is named as, each point's class; or else -1."""
    if sample.class_names is None:
        return np.full(len(sample.points), -1)
    indices_by_key = {normalize_name(name): index for index, name in enumerate(groups)}
    for index, members in enumerate(groups.values()):
        indices_by_key |= dict.fromkeys(map(normalize_name, members), index)
    names, inverse = np.unique(sample.class_names, return_inverse=True)
    indices = [indices_by_key.get(normalize_name(name), -1) for name in names.tolist()]
    return np.array(indices, np.intp)[inverse]


def count_classes(sample: Sample, groups: Mapping[str, Sequence[str]]) -> NDArray[np.intp]:
    """Return the number of points in each group. A single group has all points."""
    if len(groups) == 1:
        return np.array([len(sample.points)])
    indices = index_classes(sample, groups)
    return np.bincount(indices[indices >= 0], minlength=len(groups))
