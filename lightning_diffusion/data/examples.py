"""What the stream draws its batches from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_diffusion.data.stream import Batch, Plan
from lightning_diffusion.diffusion.randomness import ExampleRandom


class Examples(ABC):
    """A split that can be sent to loader workers. `indices` are the records that belong to it."""

    indices: Sequence[int]

    @abstractmethod
    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        """A batch's tensors. Any augmentation must draw from `random`."""

    @abstractmethod
    def name(self, index: int) -> str:
        """How a user would find the example."""

    def batch(self, plan: Plan) -> Batch:
        keys = torch.tensor(plan.keys)
        return Batch(self.load(plan.indices, ExampleRandom(keys)), plan, keys)
