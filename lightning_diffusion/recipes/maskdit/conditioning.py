"""A user's further condition for the transformer, beside the time and the class."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor, nn


class Conditioning(nn.Module, ABC):
    """The base class of `model.conditioning`. Its constructor is given the transformer's `width`, if it takes that."""

    @abstractmethod
    def of_batch(self, clean: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Returns each example's condition, from its clean image or latents, or from the batch's tensors."""

    @abstractmethod
    def of_seeds(self, seeds: Sequence[int]) -> Tensor:
        """Returns the condition under which each seed is sampled."""

    @abstractmethod
    def forward(self, condition: Tensor) -> Tensor:
        """Embeds the conditions as (batch, width). That is added to the embeddings of the time and the class."""
