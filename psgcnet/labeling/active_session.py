"""A session that chooses its windows and proposes their points, and that builds a dataset."""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from psgcnet.atomic import atomic_write
from psgcnet.count.inputs import plan_tasks
from psgcnet.count.task import Wanted
from psgcnet.count.writers import escape_formula
from psgcnet.errors import ParameterError, PsgcnetError
from psgcnet.labeling.overview import Overview, OverviewSource
from psgcnet.labeling.selection import Candidate, Selector
from psgcnet.labeling.session import MODEL_NAME, MODEL_ORIGIN, ConfirmedWindow, Item, Session
from psgcnet.labeling.window_source import Window, WindowSource, is_mostly_nodata
from psgcnet.media.files import normalize_name
from psgcnet.media.images import ImageSource
from psgcnet.media.rasters import get_georeferenced_raster
from psgcnet.model.metadata import MAX_CLASSES, UNNAMED_CLASS, Preprocessing
from psgcnet.output_directory import require_replaceable
from psgcnet.survey import window_files
from psgcnet.survey.window_files import LabeledPoint

if TYPE_CHECKING:  # these import torch
    from psgcnet.labeling.learner import Learner
    from psgcnet.labeling.quick_model import QuickModel

_OBJECT_SIZE = 24  # in the network's pixels
_MIN_OBJECT_SIZE, _MAX_OBJECT_SIZE = 3, 480  # in input pixels
_MAX_CLASS_NAME_LENGTH = 60

logger = logging.getLogger(__name__)


class ActiveSession(Session):
    """An existing session in `directory` continues, with its own model, scale and classes."""

    def __init__(
        self,
        inputs: Iterable[str | os.PathLike[str]],
        directory: Path,
        model: str | os.PathLike[str] | None = None,
        *,
        seed: int = 0,
        selector: Selector | None = None,
    ) -> None:
        super().__init__(directory)
        self._paths = self._list_inputs(inputs)
        self._seed = seed
        self._selector = selector or Selector(seed)
        self._overview_source = OverviewSource(self._paths, seed)
        self._overview: Overview | None = None
        if not self.settings:  # raises now if no input is readable
            self.change_overview()

        require_replaceable(directory / MODEL_NAME, MODEL_ORIGIN.source)
        if self.settings and (directory / MODEL_NAME).exists():
            model = directory / MODEL_NAME
            logger.info("Continuing with %s", model)
        # Loading takes seconds, in which the user can measure an object.
        self._loader = ThreadPoolExecutor(1)
        self._loading = self._loader.submit(_load_model, model, seed)
        self._model_classes = None if model is None else list(self._model.metadata.classes)
        self.learner: Learner | None = None
        if self.settings:
            learner = self._create_learner()
            learner.exclude([Window(item.input, item.frame, item.box) for item in self.items])
            self._prepare_current()
            confirmed = map(self._describe_confirmed, filter(self._is_confirmed, self.items))
            learner.submit(list(confirmed), self.classes)

    @property
    def _model(self) -> "QuickModel":
        return self._loading.result()

    def describe(self) -> dict[str, Any]:
        state = super().describe() | {"mode": "training"}
        if self.learner is not None:
            error = self.learner.error
            return state | {"is_training": self.learner.is_busy, "error": error and str(error)}
        number, window, _ = self.get_overview()
        left, top, right, bottom = window.box
        return state | {
            "step": "size",
            "classes": self._model_classes or [UNNAMED_CLASS],
            "has_model": self._model_classes is not None,
            "overview": {
                "index": number,
                "input": Path(window.path).name,
                "size": (right - left, bottom - top),
            },
        }

    def change_overview(self) -> None:
        """Show another image in the first step."""
        self._overview = self._overview_source.draw()

    def get_overview(self) -> Overview:
        if self._overview is None:
            self._overview = self._overview_source.draw()
        return self._overview

    def start(
        self, center: tuple[float, float] | None, object_size: float | None, classes: Sequence[str]
    ) -> None:
        """Set the scale from one object in the overview, or without one keep the model's."""
        if self.learner is not None:
            raise ParameterError("the objects' size is already set")
        overview_window = self.get_overview().window
        image = overview_window.open_image()
        preprocessing = self._choose_preprocessing(image, object_size)
        self.classes = _validate_classes(classes or [UNNAMED_CLASS])
        self._model.set_classes(self.classes)
        self.settings = asdict(preprocessing)
        learner = self._create_learner()

        grid = self._source.create_grid(image)
        start, stop = np.reshape(overview_window.box, (2, 2))
        point = (start + stop) / 2 if center is None else start + center
        box = tuple(grid.get_boxes(grid.find_index(point)).tolist())
        window = overview_window._replace(box=box)
        learner.exclude([window])
        self._add_item(learner.propose(window))
        self._prepare_current()
        self._save()
        learner.submit([], self.classes)

    def add_class(self, name: str) -> None:
        self.classes = _validate_classes([*self.classes, name])
        self._save()

    def confirm(self, name: str, revision: int) -> None:
        super().confirm(name, revision)
        assert self.learner is not None
        self.learner.submit([self._describe_confirmed(self._find_item(name))], self.classes)

    def close(self) -> None:
        self._loader.shutdown()
        if self.learner is not None:
            self.learner.close()

    def _list_inputs(self, inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
        window_paths = {self._get_image_path(item).resolve() for item in self.items}
        paths = []
        for task in plan_tasks(map(Path, inputs), Wanted(), None):
            if task.path.resolve() not in window_paths:
                paths.append(task.path)
        if not paths:
            raise ParameterError("the inputs have only labeled windows", "name the original images")
        return paths

    def _choose_preprocessing(self, image: ImageSource, object_size: float | None) -> Preprocessing:
        if object_size is None and self._model.is_trained:
            preprocessing = self._model.metadata.preprocessing
            scale = min(preprocessing.compute_scales(image.size, None))
            return replace(preprocessing, scale=scale, short_side=None, white_level=None)
        if object_size is None or not _MIN_OBJECT_SIZE <= object_size <= _MAX_OBJECT_SIZE:
            raise ParameterError(
                f"the objects' size must be from {_MIN_OBJECT_SIZE} to {_MAX_OBJECT_SIZE} pixels, "
                f"got {object_size}"
            )
        resolution = image.ground_resolution and float(np.mean(image.ground_resolution))
        return Preprocessing(round(_OBJECT_SIZE / object_size, 2), resolution or None)

    def _create_learner(self) -> "Learner":
        model = self._model  # waits for the imports in the loader's thread
        from psgcnet.labeling.learner import Learner

        preprocessing = Preprocessing(**self.settings)

        def get_side(image: ImageSource) -> np.ndarray:
            scales = preprocessing.compute_scales(image.size, image.ground_resolution)
            return np.divide(window_files.WINDOW_SIDE, scales)

        self._source = WindowSource(self._paths, get_side, self._seed + len(self.items))
        model_path = self.directory / MODEL_NAME
        self.learner = Learner(model, preprocessing, self._source, model_path, self._selector)
        return self.learner

    def _prepare_current(self) -> None:
        assert self.learner is not None
        while self.cursor == len(self.items) and (candidate := self.learner.take_next()):
            self._add_item(candidate)

    def _add_item(self, candidate: Candidate) -> None:
        """Copy the window's pixels to the session, unless they are unreadable or mostly nodata."""
        window, result = candidate.window, candidate.result
        try:
            image = window.open_image()
            reader = image.decode()
            patch = window_files.read_window(reader, window.box)
            view = window_files.read_view(reader, window.box)
        except (PsgcnetError, OSError) as error:
            logger.warning("skipped %s", error)
            return
        if is_mostly_nodata(patch):
            return

        view_box = window_files.compute_view_box(window.box, image.size)
        item = Item(self._choose_name(window), window.path, window.frame, window.box, view_box)
        window_files.save_png(window_files.get_view_path(self.directory, item.name), view)
        if raster := get_georeferenced_raster(image):
            item.image_suffix = ".tif"
            window_files.save_geotiff(self._get_staged_path(item), patch, raster, window.box)
        else:
            window_files.save_png(self._get_staged_path(item), patch)
        if result is not None:
            points = result.points.clip(0, item.size).round(2)
            item.draft = list(map(LabeledPoint, *points.T.tolist(), result.point_classes))
            item.proposed_count = len(item.draft)
        self.items.append(item)

    def _choose_name(self, window: Window) -> str:
        """A dataset groups the names that differ only in the frame number, as one clip."""
        stem = re.sub(r"[^\w-]", "_", Path(window.path).stem)[:50]
        suffix = f"_x{window.box[0]}_y{window.box[1]}"
        if window.frame is not None:
            suffix += f"_frame{window.frame}"
        used_stems = {path.stem for path in self.directory.iterdir()} | {i.name for i in self.items}
        used_keys = set(map(normalize_name, used_stems))
        names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
        return next(name for name in names if normalize_name(name) not in used_keys)

    def _get_staged_path(self, item: Item) -> Path:
        """An unconfirmed window's image is hidden from the dataset."""
        view_path = window_files.get_view_path(self.directory, item.name)
        return view_path.with_name(f"{item.name}.window{item.image_suffix}")

    def _write_labels(self, item: Item, points: Sequence[LabeledPoint]) -> None:
        if not self._get_image_path(item).exists():
            with atomic_write(self._get_image_path(item)) as temporary_path:
                shutil.copyfile(self._get_staged_path(item), temporary_path)
        super()._write_labels(item, points)

    def _describe_confirmed(self, item: Item) -> ConfirmedWindow:
        view_path = self.get_view_path(item.name)
        points = self._read_points(item)
        return ConfirmedWindow(self._get_image_path(item), view_path, item.view_box, points)


def _load_model(model: str | os.PathLike[str] | None, seed: int) -> "QuickModel":
    from psgcnet.labeling.quick_model import QuickModel, load_initial_model

    quick_model = QuickModel(load_initial_model(model, seed), seed)
    backbone = quick_model.metadata.architecture.backbone
    logger.info("Proposals come from a head on %s: pytorch on cpu, fp32", backbone)
    return quick_model


def _validate_classes(names: Sequence[str]) -> list[str]:
    names = [name.strip() for name in names]
    for name in names:
        is_plain = name.isprintable() and escape_formula(name) == name
        if not (is_plain and 0 < len(name) <= _MAX_CLASS_NAME_LENGTH):
            raise ParameterError(
                f"a class name must have 1 to {_MAX_CLASS_NAME_LENGTH} characters, and not start "
                f"with =, +, - or @, got {name[:80]!r}"
            )
    if len(set(map(normalize_name, names))) < len(names):
        raise ParameterError("two classes have the same name")
    if len(names) > MAX_CLASSES:
        raise ParameterError(f"there can be {MAX_CLASSES} classes, got {len(names)}")
    return names
