"""The outputs of a whole job: counts.csv and report.html."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

from psgcnet.count.rows import Row
from psgcnet.count.task import Task
from psgcnet.count.totals import JobTotal
from psgcnet.count.writers import write_csv_rows
from psgcnet.errors import OutputExistsError
from psgcnet.hashing import hash_bytes, hash_file
from psgcnet.output_directory import (
    Origin,
    get_origin,
    move_output,
    remove_output,
    require_replaceable,
    write_output,
)
from psgcnet.visualization.html_report import InputSummary, write_html_report

_COUNT_COLUMNS = (
    "input",
    "frame",
    "time",
    "region",
    "count",
    "low",
    "high",
    "per_hectare",
    "error",
)
_STATUS_COLUMNS = ("scale", "out_of_domain", "out_of_domain_fraction", "outside", "warning")
COLUMNS = (*_COUNT_COLUMNS, *_STATUS_COLUMNS, "unique_count", "overlaps")
STREAM_COLUMNS = (*_COUNT_COLUMNS, "dropped_frames", "reconnections", *_STATUS_COLUMNS)

_CLASS_COLUMN_PREFIX = "count_"
_SOURCE = "psgcnet count"
_TABLE_NAME = "counts.csv"
_PARTIAL_TABLE_NAME = "counts.partial.csv"
_REPORT_NAME = "report.html"

logger = logging.getLogger(__name__)


def check_job_outputs(output_directory: Path, *, report: bool) -> None:
    """Raise if the job would overwrite a file that is not an unmodified output of a job."""
    require_replaceable(output_directory / _TABLE_NAME, _SOURCE)
    if report:
        require_replaceable(output_directory / _REPORT_NAME, _SOURCE)
    # The partial table changes with every row, so it has no record.
    partial_path = output_directory / _PARTIAL_TABLE_NAME
    header = _read_header(partial_path)
    if header and not header.startswith(",".join(_COUNT_COLUMNS)):
        cause = "was not written by psgcnet, and would be overwritten"
        raise OutputExistsError(cause, "move it, or use another `out`", path=partial_path)


def compute_inputs_key(inputs: Iterable[Path]) -> str:
    """Identify a job's inputs, so that repeating the job replaces its table."""
    return hash_bytes(repr(sorted(str(path.resolve()) for path in inputs)).encode())


def write_job_outputs(
    results: Iterable[tuple[Task, Iterable[Row]]],
    output_directory: Path,
    *,
    class_names: Sequence[str],
    inputs_key: str | None,
    report_description: str | None,
) -> Iterator[Row]:
    """Yield every row after appending it to counts.partial.csv, which finally becomes counts.csv.

    `inputs_key` is None for a live stream. With a `report_description`, also write report.html.
    """
    table_path = output_directory / _TABLE_NAME
    partial_path = output_directory / _PARTIAL_TABLE_NAME
    if _read_header(partial_path).startswith(",".join(STREAM_COLUMNS)):
        _archive_table(partial_path)  # of a killed stream, which cannot be counted again

    summaries = []
    total = JobTotal()
    columns: tuple[str, ...] = STREAM_COLUMNS if inputs_key is None else COLUMNS
    if len(class_names) > 1:
        columns += tuple(_CLASS_COLUMN_PREFIX + name for name in class_names)
    with write_csv_rows(partial_path, columns) as write_row:
        for task, rows in results:
            summary = None
            if report_description is not None:
                summary = InputSummary(task.name, task.thumbnail_path)
                summaries.append(summary)
            for row in rows:
                for record in _flatten_row(row):
                    write_row(record)
                if summary is not None:
                    summary.add_row(row)
                total.add_row(row)
                yield row

    # A report is stale unless it was made from an identical table.
    report_path = output_directory / _REPORT_NAME
    report_origin = Origin(_SOURCE, hash_file(partial_path))
    if get_origin(report_path) != report_origin:
        remove_output(report_path, _SOURCE)

    previous = get_origin(table_path)
    if previous is not None and (inputs_key is None or previous.key != inputs_key):
        _archive_table(table_path)
    move_output(partial_path, table_path, Origin(_SOURCE, inputs_key))
    if report_description is not None:
        with write_output(report_path, report_origin) as temporary_path:
            write_html_report(temporary_path, report_description, summaries, total.describe())


def _read_header(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline().strip()


def _archive_table(path: Path) -> None:
    candidates = (path.with_name(f"counts.{number}.csv") for number in count(1))
    archive_path = next(candidate for candidate in candidates if not candidate.exists())
    move_output(path, archive_path, Origin(_SOURCE))
    logger.info("The table of an earlier job is now %s", archive_path)


def _flatten_row(row: Row) -> Iterator[Row]:
    """Yield the CSV record of the whole image or frame, then one for each region."""
    low, high = row.get("interval", (None, None))
    unique = {} if "frame" in row or "overlaps" in row else row.get("unique", row)
    image_cells = {"low": low, "high": high, "unique_count": unique.get("count")}
    yield row | image_cells | _flatten_classes(row)
    for name, region in row.get("regions", {}).items():
        unique_count = unique.get("regions", {}).get(name, {}).get("count")
        region_cells = {"region": name, "count": None, "unique_count": unique_count}
        yield row | region_cells | region | _flatten_classes(region)


def _flatten_classes(row: Row) -> Row:
    return {_CLASS_COLUMN_PREFIX + name: count for name, count in row.get("classes", {}).items()}
