"""Host-side work, such as decoding image files, in threads that overlap with an accelerator's computation."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_THREAD_COUNT = 8
_MAX_PENDING_COUNT = 128
_MAX_PENDING_BYTES = 2**29


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], get_byte_count: Callable[[R], int], *, enabled: bool = True
) -> Iterator[R]:
    """Yield ``function(item)`` for each item in order, and compute later results in background threads.

    Args:
        function: A thread-safe function. Its exception is raised at the position of the item that caused it.
        items: The inputs. They are iterated in the calling thread.
        get_byte_count: Returns the memory that a result needs. The largest so far limits the number of pending items.
        enabled: If false, no thread is started. On a CPU, threads would only compete with the model.
    """
    if not enabled:
        yield from map(function, items)
        return
    thread_count = min(os.cpu_count() or 1, _MAX_THREAD_COUNT)
    pending: deque[Future[R]] = deque()
    pending_limit = thread_count
    max_byte_count = 1
    executor = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            while len(pending) > pending_limit:
                result = pending.popleft().result()
                max_byte_count = max(max_byte_count, get_byte_count(result))
                pending_limit = min(max(_MAX_PENDING_BYTES // max_byte_count, 1), _MAX_PENDING_COUNT)
                yield result
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def group_by_cost[T](items: Iterable[T], get_cost: Callable[[T], int], max_cost: int) -> Iterator[list[T]]:
    """Yield consecutive items whose total cost is at most ``max_cost``. A more costly item is a batch of its own."""
    batch: list[T] = []
    total_cost = 0
    for item in items:
        cost = get_cost(item)
        if batch and total_cost + cost > max_cost:
            yield batch
            batch = []
            total_cost = 0
        batch.append(item)
        total_cost += cost
        if total_cost >= max_cost:
            yield batch
            batch = []
            total_cost = 0
    if batch:
        yield batch
