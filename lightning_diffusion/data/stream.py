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
    def __getitem__(self, position: int, /) -> int:
        """The index of the example at `position`."""

    def steps_for(self, epochs: int, batch: int, /) -> int: ...


class EpochOrder:
    """Every example once per epoch, in a new order each time. Finding any position costs one shuffle."""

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
    """Which examples form a batch, and the key to each one's randomness."""

    indices: list[int]
    keys: list[int]
    weights: list[float] | None = None  # in the loss; over an optimizer step their mean is 1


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
        """Each example counts by its share of its whole step's size, which every rank can work out alone."""
        for first, plan in zip(count(self.first, self.stride), self):
            step = self._plan(first - (first - self.start) % global_batch, global_batch)
            mean = sum(sizes(step)) / global_batch
            yield plan._replace(weights=[size / mean for size in sizes(plan)])


class Batch:
    """Tensors by name and their examples' random keys. The plan stays on the host, where reading it is free."""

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
        """Sharded networks need every rank in every pass, so a rank without work gets one example of weight 0."""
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
        """A batch's tensors. Any augmentation must draw from `random`."""

    @abstractmethod
    def name(self, index: int) -> str:
        """How a user would find the example."""

    def substitutes(self, index: int) -> Sequence[int]:
        """The examples that could take this one's place in a batch."""
        return self.indices

    def batch(self, plan: BatchPlan) -> Batch:
        keys = torch.tensor(plan.keys)
        return Batch(self.load(plan.indices, ExampleRandom(keys)), plan, keys)
