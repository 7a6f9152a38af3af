"""Ordered parallel maps with bounded prefetching."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import chain, islice


def get_core_count() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    # os.process_cpu_count() does this from Python 3.13.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_with_prefetch[Item, Output](
    executor: Executor,
    function: Callable[[Item], Output],
    items: Iterable[Item],
    prefetch_count: float,
    get_cost: Callable[[Item], float] = lambda item: 1,
    is_trivial: Callable[[Item], bool] = lambda item: False,
) -> Generator[Output, None, None]:
    """Yield function(item) in order, computing up to `prefetch_count` items ahead.

    An item counts as get_cost(item) items. If `items` raises, the outputs of the preceding items
    are yielded first. A trivial item runs in the caller's thread, without prefetching.
    """
    pending: deque[tuple[Future[Output], float]] = deque()
    pending_cost = 0.0
    input_error: list[Exception] = []
    try:
        for item in defer_exception(items, input_error):
            if is_trivial(item):
                while pending:
                    yield pending.popleft()[0].result()
                pending_cost = 0
                yield function(item)
                continue
            pending.append((executor.submit(function, item), get_cost(item)))
            pending_cost += pending[-1][1]
            while pending and pending_cost > prefetch_count:
                pending_cost -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        for future, _ in pending:
            future.cancel()
    if input_error:
        raise input_error[0]


def map_in_threads[Item, Output](
    function: Callable[[Item], Output],
    items: Iterable[Item],
    thread_count: int | None = None,
    get_cost: Callable[[Item], float] = lambda item: 1,
    is_trivial: Callable[[Item], bool] = lambda item: False,
) -> Generator[Output, None, None]:
    """Run `map_with_prefetch` on a thread pool, by default with one thread per core."""
    thread_count = thread_count or get_core_count()
    input_errors: list[Exception] = []
    remaining = defer_exception(items, input_errors)
    head = list(islice(remaining, 2))
    if len(head) < 2:  # starting a thread would add latency, and nothing would overlap
        yield from map(function, head)
    else:
        remaining = chain(iter(head), remaining)
        del head
        with ThreadPoolExecutor(thread_count) as executor:
            yield from map_with_prefetch(
                executor, function, remaining, 2 * thread_count, get_cost, is_trivial
            )
    if input_errors:
        raise input_errors[0]


def defer_exception[Item](items: Iterable[Item], errors: list[Exception]) -> Iterator[Item]:
    """Yield `items`. If they raise, append the exception to `errors` and stop."""
    try:
        yield from items
    except Exception as error:
        errors.append(error)


def zip_with_outputs[Item, Output](
    transform: Callable[[Iterator[Item]], Iterable[Output]], items: Iterable[Item]
) -> Iterator[tuple[Item, Output]]:
    """Pair each item with its output from a one-to-one `transform` that reads ahead.

    Unlike itertools.tee, which frees items in blocks, this retains no item after yielding it.
    """
    pending: deque[Item] = deque()

    def record_items() -> Iterator[Item]:
        for item in items:
            pending.append(item)
            yield item

    for output in transform(record_items()):
        yield pending.popleft(), output
