"""The reasons why images and points of a dataset are in no split."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple


class Reason(Enum):
    """The value is the description and the remedy."""

    UNLABELED = 'without labels; `unlabelled="empty"` assumes that they have no objects'
    UNREVIEWED = (
        "with unchanged predictions as labels; correct them, or accept them with "
        "`include_unreviewed`"
    )
    UNPAIRED_FRAMES = "in sequences with more label frames than images; set `frame_step`"
    SKIPPED_FRAMES = "in label frames that have no image; add those frames to use them"
    MISSING_IMAGE = "whose image was not found; add it, or correct its name in the labels"
    INVALID = "that are unreadable, or whose labels do not fit; see the errors and warnings"
    OUT_OF_BOUNDS = "outside their images; move them"
    REPEATED = "in repeated rows; each row counts once"
    IN_IGNORED_REGION = "in ignored regions; delete the regions to count them"
    OTHER_CLASS = "of classes that are not counted; select them with `labels`"
    UNLISTED = "in no split list; add them to one, such as train.txt, or delete the lists"
    DUPLICATE = "identical to an image of another split; remove one of each pair"
    SAMPLED_FROM_TEST = "in a validation set that is sampled from the test set; use the test set"
    ADJACENT_FRAMES = "next to held-out frames of the only clip; add another clip"


class Omission(NamedTuple):
    reason: Reason
    image_count: int = 0
    point_count: int = 0

    def __str__(self) -> str:
        counts = {"images": self.image_count, "points": self.point_count}
        amounts = " and ".join(f"{count:,} {unit}" for unit, count in counts.items() if count)
        return f"{amounts} {self.reason.value}"


def sum_omissions(omissions: Iterable[Omission]) -> list[Omission]:
    """Return one total for each reason that omits anything."""
    totals = dict.fromkeys(Reason, (0, 0))
    for reason, image_count, point_count in omissions:
        totals[reason] = (totals[reason][0] + image_count, totals[reason][1] + point_count)
    return [Omission(reason, *counts) for reason, counts in totals.items() if any(counts)]
