"""Logging a run's metrics for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from psgcnet.extras import import_optional
from psgcnet.train.run_directory import MetricsRow


@contextmanager
def open_tensorboard_log(
    directory: Path, completed_steps: int
) -> Iterator[Callable[[MetricsRow], None]]:
    """Yield write_row(row). TensorBoard hides any earlier events after `completed_steps`."""
    import_optional("tensorboard", "`tensorboard`")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(directory), purge_step=completed_steps + 1, flush_secs=10) as writer:

        def write_row(row: MetricsRow) -> None:
            for name, value in row.items():
                if name != "step":
                    writer.add_scalar(name, value, row["step"])

        yield write_row
