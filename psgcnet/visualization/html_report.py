"""A job's results as one self-contained HTML page."""

import base64
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from psgcnet.atomic import atomic_write
from psgcnet.console import render_options

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


@dataclass
class InputSummary:
    """Running statistics of one input's rows. Its size is independent of the number of frames."""

    name: str
    thumbnail_path: Path  # a JPEG, which need not exist
    last_row: Mapping[str, Any] | None = None  # the last one that has a count
    messages: list[str] = field(default_factory=list)  # errors and warnings of the whole input
    failed_frame_count: int = 0
    out_of_domain_count: int = 0
    row_count: int = 0  # of the rows that have a count
    count_sum: float = 0.0
    class_sums: Counter[str] = field(default_factory=Counter)
    min_count: float = math.inf
    max_count: float = -math.inf

    def add_row(self, row: Mapping[str, Any]) -> None:
        if "error" in row and "frame" in row:
            self.failed_frame_count += 1
        else:
            self.messages += [row[key] for key in ("error", "warning") if key in row]
        if row.get("out_of_domain"):
            self.out_of_domain_count += 1
        if "count" in row:
            self.last_row = row
            self.row_count += 1
            self.count_sum += row["count"]
            self.class_sums.update(row["classes"])
            self.min_count = min(self.min_count, row["count"])
            self.max_count = max(self.max_count, row["count"])

    def read_thumbnail_base64(self) -> str | None:
        if not self.thumbnail_path.exists():
            return None
        return base64.b64encode(self.thumbnail_path.read_bytes()).decode()


def write_html_report(
    path: Path, description: str, summaries: Sequence[InputSummary], total_lines: Sequence[str] = ()
) -> None:
    """Write one card for each input. Thumbnails are streamed from disk, one at a time."""
    values = {"description": description, "summaries": summaries, "total_lines": total_lines}
    render_template(path, "report.html", values)


def render_template(path: Path, name: str, values: Mapping[str, Any]) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = lambda value, digits=0: f"{value:,.{digits}f}"
    environment.filters["percent"] = lambda fraction: f"{fraction:.1%}"
    environment.filters["options"] = render_options
    template = environment.get_template(name)
    with atomic_write(path) as temporary_path:
        page = template.stream(values)
        page.dump(str(temporary_path), encoding="utf-8", errors="replace")
