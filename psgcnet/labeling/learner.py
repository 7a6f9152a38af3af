"""Active learning in a background thread: retraining, and keeping ranked candidates ready."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from psgcnet.count.split_selection import identify_training_images
from psgcnet.data.records import Sample
from psgcnet.errors import PsgcnetError
from psgcnet.labeling.quick_model import Example, Features, QuickModel, View
from psgcnet.labeling.selection import Candidate, Selector, compute_novelties, compute_uncertainty
from psgcnet.labeling.session import MODEL_ORIGIN, ConfirmedWindow
from psgcnet.labeling.window_source import Window, WindowSource, is_mostly_nodata
from psgcnet.media.images import open_image
from psgcnet.model.checkpoint import Checkpoint, save_checkpoint
from psgcnet.model.metadata import Preprocessing
from psgcnet.output_directory import write_output
from psgcnet.survey.window_files import compute_view_box, read_view

_MAX_CANDIDATES = 64
_INITIAL_CANDIDATES, _NEW_CANDIDATES = 24, 6  # encoded at the start, and in each update
_FIRST_STEPS, _STEPS = 120, 50

logger = logging.getLogger(__name__)


class Learner:
    """Only the worker thread uses the model after the first update."""

    def __init__(
        self,
        model: QuickModel,
        preprocessing: Preprocessing,
        source: WindowSource,
        model_path: Path,
        selector: Selector,
    ) -> None:
        self._model = model
        self._preprocessing = preprocessing
        self._source = source
        self._model_path = model_path
        self._selector = selector
        self._executor = ThreadPoolExecutor(1)
        self._update: Future[None] | None = None
        self._examples: dict[Path, list[Example]] = {}
        self._samples: dict[Path, Sample] = {}
        self._pool: dict[Window, Features] = {}
        self._lock = threading.Lock()  # for the following fields
        self._pending: dict[Path, ConfirmedWindow] = {}
        self._classes = list(model.metadata.classes)
        self._used_windows: set[Window] = set()
        self._candidates: list[Candidate] = []
        self._retired_windows: list[Window] = []  # that left the pool unlabeled

    @property
    def is_busy(self) -> bool:
        return self._update is not None and not self._update.done()

    @property
    def error(self) -> BaseException | None:
        """Why the last update failed."""
        return None if self._update is None or self.is_busy else self._update.exception()

    def wait(self) -> None:
        if self._update is not None:
            self._update.result()

    def close(self) -> None:
        self._executor.shutdown()

    def exclude(self, windows: Sequence[Window]) -> None:
        with self._lock:
            self._used_windows.update(windows)

    def submit(self, windows: Sequence[ConfirmedWindow], classes: Sequence[str]) -> None:
        """Start an update with these new or edited windows."""
        with self._lock:
            self._pending |= {window.image_path: window for window in windows}
            self._classes = list(classes)
        if self._update is not None:
            self._update.cancel()  # if it has not started, the new one does its work
        self._update = self._executor.submit(self._run_update)

    def propose(self, window: Window) -> Candidate:
        """Predict one window at once. Call it only while no update runs."""
        features = self._encode(window) if self._model.is_trained else None
        return Candidate(window, None if features is None else self._model.predict(features), 0, 0)

    def take_next(self) -> Candidate | None:
        """Return the best window by the last finished update, or None if all are used."""
        candidate = self._take_ranked() or self._take_unranked()
        if candidate is None and self.is_busy:  # the update may hold the last windows
            with suppress(PsgcnetError, OSError):
                self.wait()
            candidate = self._take_ranked() or self._take_unranked()
        if candidate is not None:
            self.exclude([candidate.window])
        return candidate

    def _take_ranked(self) -> Candidate | None:
        with self._lock:
            unused = [item for item in self._candidates if item.window not in self._used_windows]
        return self._selector.select(unused) if unused else None

    def _take_unranked(self) -> Candidate | None:
        window = self._draw()
        return None if window is None else Candidate(window, None, 0, 0)

    def _draw(self) -> Window | None:
        while True:
            window = self._source.draw()
            with self._lock:
                if window is None and self._retired_windows:
                    window = self._retired_windows.pop(0)
                if window not in self._used_windows:
                    return window

    def _run_update(self) -> None:
        with self._lock:
            windows, self._pending = self._pending, {}
            classes = self._classes
        try:
            if windows:
                self._model.set_classes(classes)
                self._train(list(windows.values()))
            self._refresh_pool()
            self._rank_pool()
            if windows and self._model.is_trained:
                self._save_model()
        except Exception as error:  # the page shows it too, and labeling continues
            is_bug = not isinstance(error, PsgcnetError | OSError)
            logger.error("the quick model was not updated: %s", error, exc_info=is_bug)
            raise

    def _train(self, windows: Sequence[ConfirmedWindow]) -> None:
        recent = []
        for image_path, view_path, view_box, points in windows:
            image, view_image = open_image(image_path), open_image(view_path)
            patch = view_image.decode().read((0, 0, *view_image.size), view_image.size)
            scales = self._preprocessing.compute_scales(image.size, image.ground_resolution)
            examples = self._model.create_examples(
                View(patch, view_box, image.size, scales), points
            )
            self._examples[image_path] = examples
            self._samples[image_path] = Sample(
                image_path, image_path.name, image, np.empty((0, 2)), (0, 0, *image.size)
            )
            recent += examples
        examples = [example for copies in self._examples.values() for example in copies]
        if self._model.is_trained or any(example.labels for example in examples):
            self._model.fit(examples, recent, _STEPS if self._model.is_trained else _FIRST_STEPS)

    def _refresh_pool(self) -> None:
        with self._lock:
            for window in self._used_windows & self._pool.keys():
                del self._pool[window]
        for _ in range(_NEW_CANDIDATES if self._pool else _INITIAL_CANDIDATES):
            if (new_window := self._draw()) and (features := self._encode(new_window)):
                self._pool[new_window] = features
        for window in list(self._pool)[:-_MAX_CANDIDATES]:
            del self._pool[window]
            with self._lock:
                self._retired_windows.append(window)

    def _encode(self, window: Window) -> Features | None:
        """Return None for a window that is unreadable or mostly nodata."""
        try:
            image = window.open_image()
            scales = self._preprocessing.compute_scales(image.size, image.ground_resolution)
            patch = read_view(image.decode(max(scales)), window.box)
        except (PsgcnetError, OSError) as error:
            logger.warning("skipped %s", error)
            return None
        if is_mostly_nodata(patch):
            return None
        left, top, right, bottom = window.box
        view_box = compute_view_box(window.box, image.size)
        return self._model.encode(View(patch, view_box, (right - left, bottom - top), scales))

    def _rank_pool(self) -> None:
        if not self._pool:
            return
        labeled = [copies[0].features for copies in self._examples.values()]
        embeddings, labeled_embeddings = (
            np.array([item.deep.float().mean((0, 2, 3)).numpy() for item in features])
            for features in (self._pool.values(), labeled)
        )
        novelties = compute_novelties(embeddings, labeled_embeddings)
        candidates = []
        for (window, features), novelty in zip(self._pool.items(), novelties, strict=True):
            result = self._model.predict(features) if self._model.is_trained else None
            uncertainty = compute_uncertainty(result) if result else 0.0
            candidates.append(Candidate(window, result, uncertainty, novelty))
        with self._lock:
            self._candidates = candidates

    def _save_model(self) -> None:
        training = {"steps": self._model.step_count, "classes": list(self._model.metadata.classes)}
        metadata = replace(
            self._model.metadata,
            preprocessing=self._preprocessing,
            training=training | identify_training_images(list(self._samples.values())),
            validation={},
            domain={},
        )
        with write_output(self._model_path, MODEL_ORIGIN) as path:
            save_checkpoint(path, Checkpoint(self._model.network, metadata))
