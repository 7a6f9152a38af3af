"""Writers that append the frames of a video or a stream to one output file.

Each is a context manager that yields write_frame(output), and publishes its file on exit.
"""

import csv
import zipfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from psgcnet.count.point_writers import get_point_columns
from psgcnet.count.rows import Row
from psgcnet.count.task import Task
from psgcnet.media.video import write_video
from psgcnet.visualization.plots import plot_counts_over_time


class FrameOutput(NamedTuple):
    """A counted frame. The fields that the job's options do not select are None."""

    row: Row
    progress: float
    overlay: Image.Image | None
    thumbnail: bytes | None
    density: NDArray[np.float32] | None
    point_rows: list[list[str]] | None


type FrameWriter = Callable[[FrameOutput], None]


def list_frame_writers(task: Task) -> list[AbstractContextManager[FrameWriter]]:
    writers = {
        ".plot.png": _write_plot,
        ".overlay.mp4": _write_overlays,
        ".density.npz": _write_densities,
        ".csv": _write_points,
    }
    return [writers[suffix](task) for suffix in task.list_requested_suffixes()]


@contextmanager
def _write_plot(task: Task) -> Iterator[FrameWriter]:
    seconds = array("f")
    counts = {name: array("f") for name in task.class_names}

    def write_frame(output: FrameOutput) -> None:
        seconds.append(output.row["time"])
        for name, count in output.row["classes"].items():
            counts[name].append(count)

    yield write_frame
    with task.write_output(".plot.png") as path:
        plot_counts_over_time(path, seconds, counts)


@contextmanager
def _write_overlays(task: Task) -> Iterator[FrameWriter]:
    with task.write_output(".overlay.mp4") as path, write_video(path) as add_frame:

        def write_frame(output: FrameOutput) -> None:
            assert output.overlay is not None
            add_frame(output.overlay, output.row["time"])

        yield write_frame


@contextmanager
def _write_densities(task: Task) -> Iterator[FrameWriter]:
    """Write an array for each frame, named by its index. np.savez would need all in memory."""
    with task.write_output(".density.npz") as path, zipfile.ZipFile(path, "w") as archive:

        def write_frame(output: FrameOutput) -> None:
            assert output.density is not None
            with archive.open(f"{output.row['frame']}.npy", "w") as file:
                np.save(file, output.density)

        yield write_frame


@contextmanager
def _write_points(task: Task) -> Iterator[FrameWriter]:
    with task.write_output(".csv") as path, path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["frame", "time", *get_point_columns(task.class_names)])

        def write_frame(output: FrameOutput) -> None:
            assert output.point_rows is not None
            for cells in output.point_rows:
                writer.writerow([output.row["frame"], output.row["time"], *cells])

        yield write_frame
