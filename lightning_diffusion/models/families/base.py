"""What all families have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import torch

from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.lazy_weights import LazyWeights
from lightning_diffusion.models.weightless import only_measuring

KEY = "model.pretrained"


class ModelFamily(ABC):
    """A pretrained diffusers pipeline, part by part. `name` is as the user gave it, and `source` is what to read."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source

    @abstractmethod
    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        """The denoiser, with its pretrained weights."""

    @abstractmethod
    def lazy_weights(self, dtype: torch.dtype) -> LazyWeights: ...

    def lazy_network(self, dtype: torch.dtype = torch.float32) -> tuple[Any, LazyWeights | None]:
        """The denoiser without its weights, and the way to them if they are wanted."""
        if only_measuring():
            return self.network(dtype), None
        lazy = self.lazy_weights(dtype)
        return lazy.network, lazy

    def autoencoder(self) -> Autoencoder:
        autoencoder = Autoencoder(self.source, "vae", KEY)
        autoencoder.origin = f"{KEY}={self.name}"
        return autoencoder

    def hash_of(self, part: str, key: str = KEY) -> str:
        """Returns a hash of the weights of one part of the pipeline, which the setting `key` names."""
        return weights_hash(self.source, key, [part])

    @abstractmethod
    def weight_hashes(self, parts: Collection[str]) -> dict[str, Callable[[], str]]:
        """Returns ways to the hashes of the denoiser and of further `parts`, each under `<its setting>/<part>`."""
