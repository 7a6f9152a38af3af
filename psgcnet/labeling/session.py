"""A labeling session: a list of windows, their unconfirmed points, and the current one.

Each change is on disk before its method returns. A window's CSV file exists once it is confirmed.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

from psgcnet.atomic import atomic_write
from psgcnet.errors import InputError, ParameterError, summarize_exception
from psgcnet.media.pixels import Box
from psgcnet.output_directory import RECORD_DIRECTORY_NAME, Origin
from psgcnet.survey.design import Design
from psgcnet.survey.window_files import (
    LabeledPoint,
    compute_view_box,
    get_view_path,
    read_points,
    write_points,
)

MODEL_NAME, MODEL_ORIGIN = "model.pth", Origin("psgcnet label")
MAX_POINTS = 20_000  # in one window

_FORMAT_VERSION = 1


class StaleWindowError(ParameterError):
    """Another page has changed the window."""


@dataclass
class Item:
    name: str  # the stem of its files
    input: str
    frame: int | None
    box: Box  # in the input
    view_box: Box
    image_suffix: str = ".png"
    draft: list[LabeledPoint] = field(default_factory=list)
    proposed_count: int | None = None
    confirmed_count: int | None = None
    revision: int = 0

    @property
    def size(self) -> tuple[float, float]:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]


class ConfirmedWindow(NamedTuple):
    image_path: Path
    view_path: Path
    view_box: Box
    points: Sequence[LabeledPoint]


class Session:
    """Not thread-safe."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.classes: list[str] = []
        self.items: list[Item] = []
        self.cursor = 0  # equal to len(items) when no window is left
        self.settings: dict[str, Any] = {}
        self._path = directory / RECORD_DIRECTORY_NAME / "session.json"
        if self._path.exists():
            self._load()

    def describe(self) -> dict[str, Any]:
        """Return the state that the page shows."""
        confirmed = [item for item in self.items if self._is_confirmed(item)]
        state: dict[str, Any] = {
            "step": "done",
            "classes": self.classes,
            "confirmed_windows": len(confirmed),
            "confirmed_points": sum(item.confirmed_count or 0 for item in confirmed),
            "proposals": [
                {"proposed": item.proposed_count, "confirmed": item.confirmed_count}
                for item in confirmed
                if item.proposed_count is not None and item.confirmed_count is not None
            ],
            "index": self.cursor,
        }
        if self.cursor < len(self.items):
            item = self.items[self.cursor]
            state["step"] = "window"
            state["window"] = {
                "name": item.name,
                "input": Path(item.input).name,
                "frame": item.frame,
                "box": item.box,
                "size": item.size,
                "view_box": item.view_box,
                "revision": item.revision,
                "is_confirmed": self._is_confirmed(item),
                "proposed_count": item.proposed_count,
                "points": self._read_points(item),
            }
        return state

    def get_view_path(self, name: str) -> Path:
        return get_view_path(self.directory, self._find_item(name).name)

    def save_points(self, name: str, revision: int, points: Sequence[LabeledPoint]) -> None:
        """Replace the points of the window, if it is still at `revision`."""
        item = self._find_item(name, revision)
        if len(points) > MAX_POINTS:
            raise ParameterError(f"a window can have {MAX_POINTS:,} points, got {len(points):,}")
        width, height = item.size
        for x, y, label in points:
            if not (math.isfinite(x + y) and 0 <= x <= width and 0 <= y <= height):
                raise ParameterError(f"the point ({x}, {y}) is outside the window")
            if label not in self.classes:
                raise ParameterError(f"unknown class {label!r}")
        if self._is_confirmed(item):
            self._write_labels(item, points)
        else:
            item.draft = list(points)
        item.revision += 1
        self._save()

    def confirm(self, name: str, revision: int) -> None:
        item = self._find_item(name, revision)
        self._write_labels(item, self._read_points(item))
        item.draft = []
        item.revision += 1
        self._save()
        self.skip(name)

    def skip(self, name: str) -> None:
        """Go to the window after `name`, whose points remain as they are."""
        self.cursor = self.items.index(self._find_item(name)) + 1
        self._prepare_current()
        self._save()

    def go_back(self) -> None:
        self.cursor = max(self.cursor - 1, 0)
        self._save()

    def _prepare_current(self) -> None:
        """Provide a window at the cursor, if there can be another."""

    def _find_item(self, name: str, revision: int | None = None) -> Item:
        item = next((item for item in self.items if item.name == name), None)
        if item is None:
            raise ParameterError(f"unknown window {name!r}")
        if revision not in (None, item.revision):
            raise StaleWindowError("another page has changed this window", "check it again")
        return item

    def _get_labels_path(self, item: Item) -> Path:
        return self.directory / f"{item.name}.csv"

    def _get_image_path(self, item: Item) -> Path:
        return self.directory / f"{item.name}{item.image_suffix}"

    def _is_confirmed(self, item: Item) -> bool:
        return self._get_labels_path(item).exists()

    def _read_points(self, item: Item) -> list[LabeledPoint]:
        if not self._is_confirmed(item):
            return item.draft
        return read_points(self._get_labels_path(item), self._get_image_path(item), self.classes)

    def _write_labels(self, item: Item, points: Sequence[LabeledPoint]) -> None:
        write_points(self._get_labels_path(item), points)
        item.confirmed_count = len(points)

    def _save(self) -> None:
        content = {
            "format_version": _FORMAT_VERSION,
            "classes": self.classes,
            "cursor": self.cursor,
            "settings": self.settings,
            "items": list(map(asdict, self.items)),
        }
        with atomic_write(self._path) as temporary_path:
            temporary_path.write_text(json.dumps(content))

    def _load(self) -> None:
        try:
            content = json.loads(self._path.read_bytes())
            if content["format_version"] > _FORMAT_VERSION:
                raise ValueError("it is from a newer release")
            self.classes, self.cursor = content["classes"], content["cursor"]
            self.settings = content["settings"]
            self.items = [Item(**fields) for fields in content["items"]]
            for item in self.items:
                item.box = cast(Box, tuple(item.box))
                item.draft = [LabeledPoint(*point) for point in item.draft]
                if Path(item.name + item.image_suffix).name != item.name + item.image_suffix:
                    raise ValueError(f"{item.name!r} is not a file name")
        except (ValueError, KeyError, TypeError) as error:
            cause = f"is not a labeling session ({summarize_exception(error)})"
            raise InputError(cause, "restore it, or use another `out`", path=self._path) from error


class SurveySession(Session):
    """Labels a survey's samples. It proposes no points, which would bias them toward the model."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        design = Design.load(directory)
        self.classes = design.classes
        for index in range(len(self.items), design.sample_count):
            box, source = tuple(design.boxes[index].tolist()), design.get_input(index)
            view_box = compute_view_box(box, source.size)
            self.items.append(Item(design.get_sample_name(index), source.name, None, box, view_box))
        for item in self.items:
            item.confirmed_count = len(self._read_points(item))
        self.cursor = self._find_unconfirmed()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"mode": "survey", "window_count": len(self.items)}

    def _prepare_current(self) -> None:
        if self.cursor == len(self.items):  # skipped samples come up again
            self.cursor = self._find_unconfirmed()

    def _find_unconfirmed(self) -> int:
        indices = range(len(self.items))
        return next((i for i in indices if not self._is_confirmed(self.items[i])), len(self.items))
