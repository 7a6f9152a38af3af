"""Pairing the frame numbers in a sequence's label file with its images."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from psgcnet.data.image_index import ImageIndex
from psgcnet.data.records import ImageAnnotations, Match
from psgcnet.errors import InputError

_TRAILING_NUMBER_PATTERN = re.compile(r"[0-9]{1,18}$")


class PairedSequence(NamedTuple):
    matches: list[Match]
    unpaired_image_paths: list[Path]  # all of its images, if `frame_step` is required


def pair_frames(
    label_path: Path, records: list[ImageAnnotations], index: ImageIndex, frame_step: int | None
) -> PairedSequence:
    """Match frame N with the image whose name ends in N.

    If the images are numbered consecutively, and the labels have at least twice as many frames,
    the images may be a renumbered subset. Image k is then frame `frame_step` * (k - 1) + 1.
    """
    frames = [record.frame or 0 for record in records]
    images_by_frame = _number_images(index.find_sequence(records[0].image_name, label_path))
    if 0 in images_by_frame and 0 not in frames:  # CVAT numbers its images from 0
        images_by_frame = {number + 1: path for number, path in images_by_frame.items()}

    image_count = len(images_by_frame)
    first_frame = min(images_by_frame, default=0)
    span = max(frames) - first_frame
    is_consecutive = max(images_by_frame, default=0) - first_frame + 1 == image_count
    unpaired_image_paths = []
    if image_count > 1 and is_consecutive and first_frame <= 1 and span >= 2 * image_count - 1:
        if frame_step is None:
            unpaired_image_paths = list(images_by_frame.values())
            images_by_frame = {}
            warning = _describe_mismatch(span + 1, image_count)
            records = [replace(record, warning=warning) for record in records]
        elif frame_step * (image_count - 1) > span:
            cause = f"has {span + 1} frames, too few for {image_count} images at step {frame_step}"
            raise InputError(cause, "lower `frame_step`", path=label_path)
        else:
            images_by_frame = {
                first_frame + frame_step * (number - first_frame): path
                for number, path in images_by_frame.items()
            }

    matches = [
        Match(label_path, record, images_by_frame.get(frame))
        for record, frame in zip(records, frames, strict=True)
    ]
    return PairedSequence(matches, unpaired_image_paths)


def _describe_mismatch(frame_count: int, image_count: int) -> str:
    frame_step = round(frame_count / image_count)
    return (
        f"sequences such as this one have labels for {frame_count} frames and only {image_count} "
        f"images, and are not used; if the images are frames 1, {1 + frame_step}, "
        f"{1 + 2 * frame_step} and so on, add `frame_step={frame_step}`, and if they are the first "
        "frames, `frame_step=1`"
    )


def _number_images(image_paths: list[Path]) -> dict[int, Path]:
    images_by_number: dict[int, Path] = {}
    for path in image_paths:
        if match := _TRAILING_NUMBER_PATTERN.search(path.stem):
            other_path = images_by_number.setdefault(int(match[0]), path)
            if other_path != path:
                cause = f"has the same frame number as {other_path.name}"
                raise InputError(cause, "rename or move one", path=path)
    return images_by_number
