"""Running a stream of frames in batches of equal shape, with several batches in flight."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field

from psgcnet.parallel import defer_exception
from psgcnet.runtime.runner import Frame, Outputs, PendingOutputs, Runner

_MIN_QUEUE_LENGTH = 2  # one batch runs while the next is queued
_QUEUED_BATCHES = 4  # so that the edge tiles of consecutive images can fill a batch


@dataclass
class _Batch:
    shape: tuple[int, ...]
    frames: list[Frame] = field(default_factory=list)
    pending: PendingOutputs | None = None
    outputs: Outputs | None = None


def run_in_batches[Item](
    runner: Runner, inputs: Iterable[tuple[Item, Frame | None]]
) -> Generator[tuple[Item, Outputs | None], None, None]:
    """Yield each item with its frame's outputs, in order. An item without a frame gets None.

    A batch is submitted when it is full, or when its first item is the next to be yielded.
    """
    open_batches: dict[tuple[int, ...], _Batch] = {}
    queue: deque[tuple[Item, _Batch | None, int]] = deque()
    max_queue_length = _MIN_QUEUE_LENGTH

    def submit(batch: _Batch) -> PendingOutputs:
        if batch.pending is None:
            batch.pending = runner.submit(open_batches.pop(batch.shape).frames)
            batch.frames = []
        return batch.pending

    def pop_result() -> tuple[Item, Outputs | None]:
        item, batch, index = queue.popleft()
        if batch is None:
            return item, None
        if batch.outputs is None:
            batch.outputs = submit(batch).result()
        return item, Outputs._make(None if part is None else part[index] for part in batch.outputs)

    input_errors: list[Exception] = []
    for item, frame in defer_exception(inputs, input_errors):
        if frame is None:
            queue.append((item, None, 0))
        else:
            shape = tuple(frame.shape)
            batch = open_batches.setdefault(shape, _Batch(shape))
            queue.append((item, batch, len(batch.frames)))
            batch.frames.append(frame)
            batch_size = runner.get_batch_size(*shape[:2])
            if runner.gpu_index is not None or batch_size > 1:
                max_queue_length = _QUEUED_BATCHES * batch_size
            if len(batch.frames) >= batch_size:
                submit(batch)
        while len(queue) >= max_queue_length:
            yield pop_result()

    for batch in list(open_batches.values()):
        submit(batch)
    while queue:
        yield pop_result()
    if input_errors:
        raise input_errors[0]
