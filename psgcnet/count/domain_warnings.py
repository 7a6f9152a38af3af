"""Log messages about inputs that are outside the model's domain."""

import logging
from collections.abc import Iterable, Iterator

from psgcnet.count.rows import Row
from psgcnet.count.task import Task

DOMAIN_REMEDY = (
    "set `scale` or `resolution` if the objects have another size than in training, or fine-tune "
    "the model on such images with 'psgcnet train --init'"
)

logger = logging.getLogger(__name__)


def warn_about_domain(
    results: Iterable[tuple[Task, Iterable[Row]]],
) -> Iterator[tuple[Task, Iterable[Row]]]:
    """Pass `results` through. Log the remedy once, and the flagged fraction of each video."""
    has_warned = False

    def check_rows(task: Task, rows: Iterable[Row]) -> Iterator[Row]:
        nonlocal has_warned
        counted_count = 0
        flagged_count = 0
        for row in rows:
            if "count" in row:
                counted_count += 1
            if row.get("out_of_domain"):
                flagged_count += 1
            if flagged_count and not has_warned:
                has_warned = True
                logger.warning(
                    "inputs that are out of domain, such as %s, are unlike the model's training "
                    "images. Their counts may be far off, and have no interval; %s",
                    task.name,
                    DOMAIN_REMEDY,
                )
            yield row
        if flagged_count and task.has_frames:
            logger.warning(
                "%s: %d of %d frames (%.0f%%) are out of domain",
                task.name,
                flagged_count,
                counted_count,
                100 * flagged_count / counted_count,
            )

    for task, rows in results:
        yield task, check_rows(task, rows)
