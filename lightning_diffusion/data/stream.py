"""The endless stream of training examples. A position in it fixes the example and all of its randomness."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys, shuffled
from lightning_diffusion.runtime.ragged import ON_HOST


class Order(Protocol):
    """An endless ordering of a dataset's examples."""

    def __getitem__(self, position: int, /) -> int:
        """Returns the index of the example at `position`."""

    def steps_for(self, epochs: int, batch: int, /) -> int: ...


class EpochOrder:
    """An order with every example once per epoch, reshuffled each time. Finding any position costs one shuffle."""

    def __init__(self, indices: Sequence[int], seed: int, label: str = "") -> None:
        self.indices, self.seed, self.label = indices, seed, label
        self._epoch, self._order = -1, torch.empty(0).numpy()

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.indices))
        if epoch != self._epoch:
            self._epoch, self._order = (
                epoch,
                shuffled(self.seed, f"{self.label}epoch {epoch}", len(self.indices)).numpy(),
            )
        return int(self.indices[self._order[offset]])

    def steps_for(self, epochs: int, batch: int) -> int:
        return -(-epochs * len(self.indices) // batch)


class BatchPlan(NamedTuple):
    """The indices of a batch's examples, and the key that seeds each one's randomness."""

    indices: list[int]
    keys: list[int]
    weights: list[float] | None = None  # loss weights, whose mean over an optimizer step is 1


class Stream:
    """One rank's batches from position `start` on.

    Ranks take turns, so each optimizer step covers one unbroken run of positions however the run is divided.
    """

    def __init__(self, order: Order, seed: int, batch_size: int, start: int = 0, rank: int = 0, ranks: int = 1) -> None:
        self.order, self.seed, self.batch_size, self.start = order, seed, batch_size, start
        self.first, self.stride = start + rank * batch_size, ranks * batch_size

    def __iter__(self) -> Iterator[BatchPlan]:
        for first in count(self.first, self.stride):
            yield self._plan(first, self.batch_size)

    def _plan(self, first: int, size: int) -> BatchPlan:
        positions = range(first, first + size)
        keys = example_keys(self.seed, "train", torch.tensor(positions))
        return BatchPlan([self.order[position] for position in positions], keys.tolist())

    def weighted(self, sizes: Callable[[BatchPlan], Sequence[int]], global_batch: int) -> Iterator[BatchPlan]:
        """Yields the batch plans with loss weights, so that each token or frame counts equally in a step's loss.

        An example's weight is its size over the step's mean size, which every rank can compute without communication.
        """
        for first, plan in zip(count(self.first, self.stride), self):
            step = self._plan(first - (first - self.start) % global_batch, global_batch)
            mean = sum(sizes(step)) / global_batch
            yield plan._replace(weights=[size / mean for size in sizes(plan)])


class Batch:
    """A batch's tensors by name, and its examples' random keys. The plan stays on the CPU, so reading needs no sync."""

    def __init__(self, tensors: Mapping[str, Tensor], plan: BatchPlan, keys: Tensor) -> None:
        self.tensors, self.plan, self.keys = tensors, plan, keys

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise KeyError(f"The batch has no {name!r}, only {', '.join(self.tensors)}.")
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def is_filler(self) -> bool:
        """Whether this is one example of weight 0, for an idle rank: sharded models need every rank in every pass."""
        return self.plan.weights == [0.0]

    @property
    def random(self) -> ExampleRandom:
        return ExampleRandom(self.keys)

    def to(self, device: torch.device) -> "Batch":
        overlap = device.type == "cuda"
        tensors = {
            name: t if name.endswith(ON_HOST) else t.to(device, non_blocking=overlap)
            for name, t in self.tensors.items()
        }
        return Batch(tensors, self.plan, self.keys.to(device, non_blocking=overlap))

    def pin_memory(self) -> "Batch":
        tensors = {name: tensor.pin_memory() for name, tensor in self.tensors.items()}
        return Batch(tensors, self.plan, self.keys.pin_memory())


class Examples(ABC):
    """A split that can be sent to loader workers. `indices` are the records that belong to it."""

    indices: Sequence[int]

    @abstractmethod
    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        """Returns a batch's tensors. Any augmentation must draw from `random`."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Returns the name by which a user would find the example."""

    def substitutes(self, index: int) -> Sequence[int]:
        """Returns the indices of the examples that could take this one's place in a batch."""
        return self.indices

    def batch(self, plan: BatchPlan) -> Batch:
        keys = torch.tensor(plan.keys)
        with torch.autocast("cpu", enabled=False):  # Evaluation loads its batches under the model's autocast.
            return Batch(self.load(plan.indices, ExampleRandom(keys)), plan, keys)
