"""Processing many items in a thread pool, with a progress bar."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from lightning_diffusion.runtime.progress import progress_bar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(
    function: Callable[[T], R], items: Sequence[T], title: str | None = None, threads: int | None = None
) -> Iterator[R]:
    """Yields `function` of each item in order, computing only a few results ahead so that memory stays bounded."""
    threads = min(16, os.cpu_count() or 1) if threads is None else max(1, threads)
    title = title if items else None
    waiting: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool, progress_bar(title, len(items)) as bar:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
                bar.update()
        while waiting:
            yield waiting.popleft().result()
            bar.update()
