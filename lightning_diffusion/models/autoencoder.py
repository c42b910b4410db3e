"""Diffusers autoencoders, and the scale at which models see their latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import from_pixels, to_pixels
from lightning_diffusion.models.frozen import Frozen, without_autocast
from lightning_diffusion.models.pretrained import lasting_name, load_pretrained, read_first

DEFAULT_AUTOENCODER = "stabilityai/sd-vae-ft-mse"

_MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE = -30.0, 20.0
_PIXELS_PER_PASS = 2**20


@dataclass(frozen=True)
class LatentSpace:
    """A model sees (latent − shift)·scale, with one value of each or one per channel. Stable Diffusion's by default."""

    autoencoder: str = DEFAULT_AUTOENCODER
    scale: Sequence[float] = (0.18215,)
    shift: Sequence[float] = (0.0,)


def sample_moments(moments: Tensor, noise: Tensor) -> Tensor:
    """mean + exp(log-variance/2)·noise, from (B, 2C, H, W) moments."""
    mean, log_variance = moments.chunk(2, dim=1)
    return mean + (log_variance.clamp(_MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE) / 2).exp() * noise


class Autoencoder(Frozen):
    """Never run under autocast, so that cached and live latents agree."""

    def __init__(self, name: str, subfolder: str | None = None, key: str = "model.autoencoder") -> None:
        self.name, self.subfolder, self.key = name, subfolder, key

    def load(self) -> Any:
        import diffusers

        if Path(self.name).is_file():
            raise UserError(f"{self.key}={self.name} is a single file. Give a hub id or a diffusers folder.")
        subfolders = [self.subfolder] if self.subfolder else [None, "vae"]  # A pipeline keeps its own in `vae`.
        config, subfolder = read_first(diffusers.AutoencoderKL.load_config, self.name, self.key, subfolders)
        cls = getattr(diffusers, str(config.get("_class_name")), None)
        if not (hasattr(cls, "encode") and hasattr(cls, "decode")):
            raise UserError(f"{self.key}={self.name} is not a diffusers autoencoder.")
        return load_pretrained(cls, self.name, self.key, subfolder).float()

    def latent_space(self) -> LatentSpace:
        config = self.network.config
        factor = config.get("scaling_factor") or 1.0
        return LatentSpace(
            lasting_name(self.name),
            [factor / deviation for deviation in config.get("latents_std") or [1.0]],
            list(config.get("latents_mean") or [config.get("shift_factor") or 0.0]),
        )

    @cached_property
    def geometry(self) -> tuple[int, int]:
        """The latents' channels, and how many pixels lie along a latent's side. Configurations name neither alike."""
        moments = self.encode(torch.zeros(1, 1, 64, 64, dtype=torch.uint8, device=self.network.device))
        return moments.shape[1] // 2, 64 // moments.shape[-1]

    def require_channels(self, channels: int) -> None:
        if self.geometry[0] != channels:
            raise UserError(
                f"{self.key}={self.name} has {self.geometry[0]} latent channels, and the model has {channels}. "
                "Name the autoencoder that made the latents."
            )

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Unscaled moments of uint8 pictures. An autoencoder without a posterior gets the smallest variance."""
        network = self.on(pixels.device)
        x = from_pixels(pixels).expand(-1, max(pixels.shape[1], network.config.get("in_channels", 3)), -1, -1)
        with without_autocast(x.device):
            output = network.encode(x.to(self.dtype), return_dict=False)[0]
        if isinstance(output, Tensor):
            return torch.cat([output, torch.full_like(output, _MIN_LOG_VARIANCE)], dim=1).float()
        return output.parameters.float()

    @torch.no_grad()
    def decode(self, latents: Tensor, rounded: bool = False) -> Tensor:
        """uint8 pictures of unscaled latents, a few at a time: a decoder's activations dwarf a denoiser's."""
        network = self.on(latents.device)
        at_once = max(1, _PIXELS_PER_PASS // (64 * latents.shape[-1] * latents.shape[-2]))
        parts = latents.to(self.dtype).split(at_once)
        with without_autocast(latents.device):
            return torch.cat([to_pixels(network.decode(part, return_dict=False)[0].float(), rounded) for part in parts])
