"""Diffusers autoencoders, and the scale at which models see their latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.data.pictures import from_pixels, to_pixels
from lightning_diffusion.errors import UserError, first_line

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


class Autoencoder:
    """Loaded on first use and run in float32. Not a Module, so it stays out of checkpoints, optimizers and casts."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def network(self) -> Any:
        from diffusers import AutoModel

        failures = []
        for subfolder in ({}, {"subfolder": "vae"}):  # A pipeline keeps its autoencoder in `vae`.
            try:
                network = AutoModel.from_pretrained(self.name, **subfolder)
            except Exception as error:  # The hub, its HTTP client and diffusers share no exception type.
                failures.append(error)
                continue
            if not (hasattr(network, "encode") and hasattr(network, "decode")):
                raise UserError(f"model.autoencoder={self.name} is a {type(network).__name__}, not an autoencoder.")
            return network.float().eval().requires_grad_(False)
        raise UserError(
            f"Cannot load the autoencoder {self.name}: {first_line(failures[0])}\n"
            "Set model.autoencoder to a hub id that this machine can reach, or to a diffusers folder."
        ) from failures[0]

    def latent_space(self) -> LatentSpace:
        config = self.network.config
        factor = config.get("scaling_factor") or 1.0
        return LatentSpace(
            str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name,
            [factor / deviation for deviation in config.get("latents_std") or [1.0]],
            list(config.get("latents_mean") or [config.get("shift_factor") or 0.0]),
        )

    @cached_property
    def geometry(self) -> tuple[int, int]:
        """The latents' channels, and how many pixels lie along a latent's side. Configurations name neither alike."""
        moments = self.encode(torch.zeros(1, 1, 64, 64, dtype=torch.uint8))
        return moments.shape[1] // 2, 64 // moments.shape[-1]

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Unscaled moments of uint8 pictures. An autoencoder without a posterior gets the smallest variance."""
        network = self.network.to(pixels.device)
        x = from_pixels(pixels).expand(-1, max(pixels.shape[1], network.config.get("in_channels", 3)), -1, -1)
        with torch.autocast(x.device.type, enabled=False):
            output = network.encode(x, return_dict=False)[0]
        if isinstance(output, Tensor):
            return torch.cat([output, torch.full_like(output, _MIN_LOG_VARIANCE)], dim=1)
        return output.parameters

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """uint8 pictures of unscaled latents, a few at a time: a decoder's activations dwarf a denoiser's."""
        network = self.network.to(latents.device)
        at_once = max(1, _PIXELS_PER_PASS // (64 * latents.shape[-1] * latents.shape[-2]))
        with torch.autocast(latents.device.type, enabled=False):
            return torch.cat(
                [to_pixels(network.decode(part.float(), return_dict=False)[0]) for part in latents.split(at_once)]
            )
