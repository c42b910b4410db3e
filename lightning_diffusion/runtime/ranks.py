"""Sharing work between ranks. The functions for that also work in a single process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_diffusion.errors import DataError, UserError, as_problem
from lightning_diffusion.heartbeat import report_progress
from lightning_diffusion.runtime.progress import progress_bar

T = TypeVar("T")
R = TypeVar("R")

_NO_LIMIT = timedelta(days=365)
_in_step = ContextVar("in_step", default=False)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


@lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    return new_host_group()


def new_host_group() -> Any:
    # gloo does not block the GPUs' streams. There is no timeout, since a rank may encode for hours while others wait.
    return dist.new_group(backend="gloo", timeout=_NO_LIMIT)


def wait_without_limit(group: Any = None) -> None:
    """Lifts the group's timeout, which a suspended job would run into. The watchdog ends stalled jobs instead."""
    cast(Any, group or dist.group.WORLD).set_timeout(_NO_LIMIT)


def own_store() -> Any:
    """Returns a new connection to the rendezvous store, for a thread that must not wait for the main thread."""
    return cast(Any, dist.group.WORLD).get_group_store().clone()


def gather(value: T) -> list[T]:
    """Returns every rank's value, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    return values


def highest(value: int) -> int:
    """Returns the largest of the ranks' values, on every rank."""
    if world_size() == 1:
        return value
    tensor = torch.tensor(int(value))
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return int(tensor)


@contextmanager
def in_step() -> Iterator[None]:
    """Declares that all ranks make the same calls within the block, so that those calls may split their work."""
    token = _in_step.set(True)
    try:
        yield
    finally:
        _in_step.reset(token)


def are_in_step() -> bool:
    return _in_step.get() and world_size() > 1


def split_batches(items: Sequence[T], batch_size: int) -> Iterator[tuple[Sequence[T], int]]:
    """Yields this rank's batches, each with the number of real items in it.

    Sharded networks need every rank in every forward pass, so a rank without work gets a filler batch with count 0.
    """
    stride = batch_size * world_size()
    for start in range(0, len(items), stride):
        report_progress()
        chunk = items[start : start + stride]
        share = -(-len(chunk) // world_size())
        mine = chunk[rank() * share : (rank() + 1) * share]
        yield mine or chunk[:1], len(mine)


def map_batches(function: Callable[[Sequence[T]], Tensor], items: Sequence[T], batch_size: int) -> Iterator[Tensor]:
    """Applies `function` to batches split over the ranks, and yields all rows on every rank, in the items' order."""
    for batch, count in split_batches(items, batch_size):
        yield torch.cat(gather(function(batch)[:count].cpu()))


def map_items(function: Callable[[T], R], items: Sequence[T], title: str | None = None) -> list[R]:
    """Applies `function` to items split over the ranks. All ranks get all results in order, or the same `DataError`."""
    results: list[R] = []
    with progress_bar(title, len(items)) as bar:
        for (item,), count in split_batches(items, 1):
            try:
                mine: list[R] | str = [function(item)][:count]
            except UserError as error:
                mine = as_problem(error)
            for share in gather(mine):
                if isinstance(share, str):
                    raise DataError(share)
                results += share
            bar.update(len(results) - bar.n)
    return results


def barrier() -> None:
    """Waits until every rank has called it."""
    highest(0)
