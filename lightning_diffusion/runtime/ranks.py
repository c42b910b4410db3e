"""Sharing work between processes. With one process, everything here is the plain case."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_diffusion.runtime.progress import progress_bar

T = TypeVar("T")
R = TypeVar("R")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


@lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    # Talking over gloo leaves the GPUs' queues running. One rank may spend hours encoding while another waits.
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    return values


def highest(value: int) -> int:
    """The largest of the ranks' values."""
    if world_size() == 1:
        return value
    tensor = torch.tensor(int(value))
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return int(tensor)


def split_batches(items: Sequence[T], batch_size: int) -> Iterator[tuple[Sequence[T], int]]:
    """This rank's batches, each with the number of its items that count.

    Sharded networks need every rank in every forward pass, so a rank left without work gets a filler that counts 0.
    """
    stride = batch_size * world_size()
    for start in range(0, len(items), stride):
        chunk = items[start : start + stride]
        share = -(-len(chunk) // world_size())
        mine = chunk[rank() * share : (rank() + 1) * share]
        yield mine or chunk[:1], len(mine)


def map_batches(function: Callable[[Sequence[T]], Tensor], items: Sequence[T], batch_size: int) -> Iterator[Tensor]:
    """Apply `function` to batches shared out over the ranks; every rank gets all rows, in the order of `items`."""
    for batch, count in split_batches(items, batch_size):
        yield torch.cat(gather(function(batch)[:count].cpu()))


def map_items(function: Callable[[T], R], items: Sequence[T], title: str | None = None) -> list[R]:
    """One item at a time on each rank. Every rank gets all results, in order."""
    results: list[R] = []
    with progress_bar(title, len(items)) as bar:
        for (item,), count in split_batches(items, 1):
            results += [result for share in gather([function(item)][:count]) for result in share]
            bar.update(len(results) - bar.n)
    return results
