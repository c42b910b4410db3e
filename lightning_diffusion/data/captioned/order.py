"""An order of examples in which each optimizer step stays within one bucket."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from lightning_diffusion.data.stream import EpochOrder
from lightning_diffusion.diffusion.randomness import shuffled


class BucketOrder:
    """Each bucket is an endless shuffled stream of its own, and each epoch deals out steps in proportion to size.

    After e epochs a bucket of n examples has had ⌈e·n/batch⌉ steps. So a small bucket trains from the first epoch, is
    not over-represented later, and any position can be found without replaying the ones before it.
    """

    def __init__(self, buckets: Sequence[Sequence[int]], seed: int, global_batch: int, start: int = 0) -> None:
        self.streams = [EpochOrder(indices, seed, f"bucket {number} ") for number, indices in enumerate(buckets)]
        self.counts = np.array([len(indices) for indices in buckets])
        self.seed, self.batch = seed, global_batch
        # A run whose batch size was changed on resuming starts between two multiples of it.
        self.origin = start % global_batch
        self._first, self._steps = 0, np.empty((0, 2), np.int64)

    def _steps_before(self, epoch: int) -> np.ndarray:
        return -(-epoch * self.counts // self.batch)

    def steps_for(self, epochs: int, batch: int) -> int:
        return sum(stream.steps_for(epochs, batch) for stream in self.streams)

    def __getitem__(self, position: int) -> int:
        step, offset = divmod(position - self.origin, self.batch)
        if not 0 <= step - self._first < len(self._steps):
            self._deal(step)
        bucket, turn = self._steps[step - self._first].tolist()
        return self.streams[bucket][turn * self.batch + offset]

    def _deal(self, step: int) -> None:
        """Lay out the epoch that holds `step`, as rows of (bucket, how many steps it has had)."""
        epochs = range((step + 1) * self.batch + 1)
        epoch = bisect_right(epochs, step, key=lambda e: self._steps_before(e).sum()) - 1
        before, after = self._steps_before(epoch), self._steps_before(epoch + 1)
        buckets = np.repeat(np.arange(len(self.counts)), after - before)
        buckets = buckets[shuffled(self.seed, f"buckets {epoch}", len(buckets)).numpy()]
        turns = np.empty_like(buckets)
        turns[np.argsort(buckets, kind="stable")] = np.concatenate(
            [np.arange(*ends) for ends in zip(before, after, strict=True)]
        )
        self._first, self._steps = int(before.sum()), np.stack([buckets, turns], axis=1)
