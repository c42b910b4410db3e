"""What all families have in common."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from lightning_diffusion.models.autoencoder import Autoencoder

KEY = "model.pretrained"


class Family(ABC):
    """A pretrained diffusers pipeline, part by part. `name` is as the user gave it, and `source` is what to read."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source

    @abstractmethod
    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        """The denoiser, with its pretrained weights."""

    def autoencoder(self) -> Autoencoder:
        return Autoencoder(self.source, "vae", KEY)
