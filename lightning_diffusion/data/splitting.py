"""Choosing the validation set. The run's seed plays no part, so that all runs are validated on the same examples."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.cached_map import cached_map_or_raise
from lightning_diffusion.data.twins import ExampleHashes, as_numbers
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.errors import UserError

log = logging.getLogger(__name__)

Split = tuple[np.ndarray, np.ndarray]  # training and validation indices

_BLOCK = 1024  # records per unit of work that ranks divide
_SMALL_SPLIT = 10  # Below this many held-out examples, chance would move their count too far.
_SPARE_CANDIDATES = 200


def hashes_of_arrays(stamp: str, count: int, read: Callable[[int], np.ndarray]) -> ExampleHashes:
    """Hashes the arrays that `read` gives, and caches the result under `stamp`."""

    def hashed(start: int) -> bytes:
        return as_numbers(digest(read(index)) for index in range(start, min(start + _BLOCK, count))).tobytes()

    starts, title = range(0, count, _BLOCK), "Choosing the validation set"
    blocks = cached_map_or_raise(digest("draws", stamp, count), starts, digest, hashed, title)
    return ExampleHashes(np.frombuffer(b"".join(blocks), np.uint64))


def split_by_content(hashes: ExampleHashes, size: float, limit: int) -> Split:
    """Holds out the examples with the lowest content hashes, each together with its twins (near-duplicates).

    `size` is a count, or a fraction that gives at most `limit`. A group of twins that would exceed it is skipped.
    """
    count, expected = len(hashes), size * len(hashes)
    share = round(expected)
    if expected >= _SMALL_SPLIT:
        # A fixed threshold on the hash keeps each example in the same split as the dataset grows.
        share = int(np.clip((hashes.content / 2.0**64 < size).sum(), expected / 2, expected * 1.5))
    wanted = held_out_count(share, count, size, limit)
    # Even where one example is wanted, a few copies of it are better than no validation.
    room = max(wanted, min(4, count // 4)) if wanted else 0
    held: list[int] = []
    decided = np.zeros(count, bool)
    for candidate in hashes.order[: 2 * wanted + _SPARE_CANDIDATES].tolist():
        if room <= 0:
            break
        if not decided[candidate] and (group := _group_of(candidate, hashes, decided, room)):
            held += group
            room = wanted - len(held)
    return np.setdiff1d(np.arange(count), held), np.array(held, np.int64)


def _group_of(first: int, hashes: ExampleHashes, decided: np.ndarray, room: int) -> list[int]:
    """Returns an example with its twins and theirs, or nothing if they exceed `room`. Marks those that it has seen."""
    group, seen = [first], {first}
    for member in group:
        twins = [twin for twin in hashes.twins_of(member).tolist() if twin not in seen]
        group += twins
        seen.update(twins)
        if len(group) > room or decided[twins].any():  # A decided twin belongs to a group that was too large.
            decided[group] = True
            return []
    decided[group] = True
    return group


def split_by_position(count: int, size: float, limit: int) -> Split:
    """Holds out the start of a fixed shuffle, which suits data that cannot change."""
    held = held_out_count(round(size * count), count, size, limit)
    order = shuffled(0, "hold out", count).numpy()
    return np.sort(order[held:]), order[:held]


def held_out_count(share: int, count: int, size: float, limit: int) -> int:
    """Returns `size` if it is a count. For a fraction, returns `share`, but at least one and never all."""
    if size >= max(1, count):
        raise UserError(f"data.val_size={size:g} leaves none of the {count} examples to train on.")
    if size >= 1:
        return int(size)
    return min(max(share, 1), limit, count - 1) if size else 0


def report_leaks(train: ExampleHashes, val: ExampleHashes, indices: Sequence[int], name: Callable[[int], str]) -> None:
    """Warns of those `indices` of a dataset's own validation split that have a twin in its training split."""
    if leaked := [name(index) for index in sorted(indices) if len(val.twins_of(index, train))]:
        log.warning(
            "%s of %s validation images have a copy in the training set, so the validation loss is too low: %s.",
            *(f"{len(leaked):,}", f"{len(indices):,}", fault_list(leaked)),
        )
