"""The interface through which a recipe runs the denoiser of any family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.lazy_weights import LazyWeights
from lightning_diffusion.models.weight_source import weight_source

KEY = "model.pretrained"


class ModelFamily(ABC):
    """How one kind of text-conditional denoiser is run."""

    takes_batches: ClassVar[bool] = True  # or else it runs its examples one by one

    @abstractmethod
    def denoise(self, network: Any, x: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """Returns the network's prediction for the noisy latents `x`, in float32."""

    @abstractmethod
    def blocks(self, network: nn.Module) -> list[nn.Module]:
        """Returns the repeated blocks of `network`."""

    @abstractmethod
    def batch_conditions(self, conditions: Sequence[Condition], device: torch.device) -> Condition:
        """Joins the text embeddings of several examples into one batch."""

    def initial_noise(self, seed: int, channels: int, rows: int, columns: int) -> Tensor:
        """Returns the noise that the family's diffusers pipeline draws from a CPU generator with this seed."""
        return torch.randn(channels, rows, columns, generator=torch.Generator().manual_seed(seed))


class PretrainedFamily(ModelFamily):
    """A family with a pretrained pipeline. `name` is as the user gave it, and `source` is the pipeline to read."""

    denoiser_name: ClassVar[str]  # in a pipeline
    text_parts: ClassVar[tuple[str, ...]] = ("text_encoder",)  # that a pipeline may have

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source

    @abstractmethod
    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        """Returns the denoiser with its pretrained weights."""

    @abstractmethod
    def lazy_weights(self, dtype: torch.dtype) -> LazyWeights:
        """Returns the denoiser's weights, which are read when they are asked for."""

    def lazy_network(self, dtype: torch.dtype = torch.float32) -> tuple[Any, LazyWeights | None]:
        """Returns the denoiser without its weights, and the `LazyWeights` that fill it."""
        return weight_source().lazy_network(self, dtype)

    def autoencoder(self) -> Autoencoder:
        autoencoder = Autoencoder(self.source, "vae", KEY)
        autoencoder.origin = f"{KEY}={self.name}"
        return autoencoder

    def hash_of(self, part: str, key: str = KEY) -> str:
        """Returns a hash of the weights of one part of the pipeline, which the setting `key` names."""
        return weights_hash(self.source, key, [part])

    @abstractmethod
    def weight_hashes(self, parts: Collection[str]) -> dict[str, Callable[[], str]]:
        """Returns functions that hash the denoiser and the further `parts`, each under `<its setting>/<part>`."""
