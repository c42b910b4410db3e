"""Diffusers autoencoders, and the scale at which models see their latents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import from_pixels, to_pixels
from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.encoders.autoencoder_file import read_autoencoder
from lightning_diffusion.models.frozen import Frozen, without_autocast
from lightning_diffusion.models.pretrained import lasting_name, load_pretrained, read_first
from lightning_diffusion.models.weight_source import weight_source

DEFAULT_AUTOENCODER = "stabilityai/sd-vae-ft-mse"

_MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE = -30.0, 20.0
_PIXELS_PER_PASS = 2**20
_RAE = "AutoencoderRAE"


@dataclass(frozen=True)
class LatentSpace:
    """The normalisation (latent − shift)·scale, with one value or one per channel. Stable Diffusion's by default."""

    autoencoder: str = DEFAULT_AUTOENCODER
    scale: Sequence[float] = (0.18215,)
    shift: Sequence[float] = (0.0,)

    @classmethod
    def of(cls, name: str, config: Mapping[str, Any]) -> "LatentSpace":
        """Returns the latent space that a diffusers autoencoder's configuration describes."""
        factor = config.get("scaling_factor") or 1.0
        return cls(
            lasting_name(name),
            [factor / deviation for deviation in config.get("latents_std") or [1.0]],
            list(config.get("latents_mean") or [config.get("shift_factor") or 0.0]),
        )


def sample_moments(moments: Tensor, noise: Tensor) -> Tensor:
    """Samples the posterior as mean + exp(log-variance/2)·noise, from (..., 2C, H, W) moments."""
    mean, log_variance = moments.chunk(2, dim=-3)
    return mean + (log_variance.clamp(_MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE) / 2).exp() * noise


class Decoder(nn.Module):
    """An autoencoder's decoder, without the final clamp, which would block gradients at saturated pixels."""

    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.post_quant_conv = autoencoder.post_quant_conv or nn.Identity()
        self.decoder: Any = autoencoder.decoder
        self.takes_frames = takes_frames(autoencoder)
        self.options = {"first_chunk": True} if "is_residual" in autoencoder.config else {}

    def forward(self, latents: Tensor) -> Tensor:
        pixels = self.decoder(
            self.post_quant_conv(latents[:, :, None] if self.takes_frames else latents), **self.options
        )
        return pixels[:, :, 0] if self.takes_frames else pixels


class Autoencoder(Frozen):
    """A frozen diffusers autoencoder. It never runs under autocast, so that cached and live latents agree."""

    def __init__(
        self, name: str, subfolder: str | None = None, key: str = "model.autoencoder", like: str | None = None
    ) -> None:
        """Records where to load from. A single file takes its architecture and scale from the pipeline `like`."""
        self.name, self.subfolder, self.key, self.like = name, subfolder, key, like
        self.origin = f"{key}={name}"  # for messages

    def load(self) -> Any:
        network = self._from_file() if Path(self.name).is_file() else self._from_folder()
        if not all(weight.is_meta or weight.isfinite().all() for weight in network.parameters()):
            raise UserError(f"The autoencoder of {self.origin} has NaN weights. Give another as model.autoencoder.")
        return network.float()

    def _from_folder(self) -> Any:
        # A pipeline keeps its autoencoder in `vae`.
        cls, _, subfolder = self._architecture(self.name, [self.subfolder] if self.subfolder else [None, "vae"])
        return load_pretrained(cls, self.name, self.key, subfolder)

    def _from_file(self) -> Any:
        if self.like is None:
            raise UserError(f"{self.key}={self.name} is a single file. Give a hub id or a diffusers folder.")
        cls, config, _ = self._architecture(self.like, ["vae"])
        return weight_source().network(
            lambda: read_autoencoder(cls.from_config(config), Path(self.name), self.key),
            lambda: partial(cls.from_config, config),
        )

    def _architecture(self, name: str, subfolders: Sequence[str | None]) -> tuple[Any, Any, str | None]:
        import diffusers

        config, subfolder = read_first(diffusers.AutoencoderKL.load_config, name, self.key, subfolders)
        cls = getattr(diffusers, str(config.get("_class_name")), None)
        if not (hasattr(cls, "encode") and hasattr(cls, "decode")):
            raise UserError(f"{self.key}={name} is not a diffusers autoencoder.")
        if config["_class_name"] == _RAE and not config.get("reshape_to_2d", True):
            raise UserError(f"{self.key}={name} gives a sequence of tokens. Set its reshape_to_2d to true.")
        return cls, config, subfolder

    def weights_hash(self) -> str:
        return weights_hash(self.name, self.key, [self.subfolder] if self.subfolder else [None, "vae"])

    @cached_property
    def is_rae(self) -> bool:
        """Whether this is a representation autoencoder, which has one size, pixels from 0 to 1, and its own scaling."""
        subfolders = [self.subfolder] if self.subfolder else [None, "vae"]
        return not Path(self.name).is_file() and self._architecture(self.name, subfolders)[0].__name__ == _RAE

    def latent_space(self) -> LatentSpace:
        if self.is_rae:
            return LatentSpace(lasting_name(self.name), [1.0], [0.0])
        return LatentSpace.of(self.name, self.network.config)

    @cached_property
    def geometry(self) -> tuple[int, int]:
        """The latent channels and the downsampling factor.

        They are measured, since configurations name them variously.
        """
        if self.is_rae:
            return self.network.config.encoder_hidden_size, self.network.config.patch_size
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
        """Returns the unscaled moments of uint8 images. An autoencoder without a posterior gets the least variance."""
        network = self.on(pixels.device)
        x, channels = from_pixels(pixels), network.config.get("in_channels", 3)
        x = x.expand(-1, max(x.shape[1], min(channels, 3)), -1, -1)
        if (x.shape[1], channels) == (3, 4):
            x = torch.cat([x, torch.ones_like(x[:, :1])], 1)  # Opaque.
        if self.is_rae:
            if x.shape[2:] != (side := network.decoder_image_size, side):
                raise UserError(f"{self.origin} decodes only squares of {side} px. Give data.resolution={side}.")
            x = (x + 1) / 2
        with without_autocast(x.device):
            output = network.encode(self._framed(x), return_dict=False)[0]
        if isinstance(output, Tensor):
            return torch.cat([output, torch.full_like(output, _MIN_LOG_VARIANCE)], dim=1).float()
        return output.parameters.float().flatten(1, -3)

    def _framed(self, x: Tensor) -> Tensor:
        return (x[:, :, None] if takes_frames(self.network) else x).to(self.dtype)

    @torch.no_grad()
    def decode(self, latents: Tensor, rounded: bool = False) -> Tensor:
        """Decodes unscaled latents to uint8 images, a few at a time: a decoder's activations dwarf a denoiser's."""
        return torch.cat([to_pixels(self._decoded(part), rounded) for part in self._in_passes(latents)])

    def decode_with_gradients(self, latents: Tensor) -> Tensor:
        """Returns images on a scale of −1 to 1. The backward pass decodes again, and keeps one pass's activations."""
        self.on(latents.device)  # Loading must not become a part of what is checkpointed.
        parts = self._in_passes(latents)
        return torch.cat([checkpoint(self._decoded, part, use_reentrant=False).float() for part in parts])

    def _in_passes(self, latents: Tensor) -> Sequence[Tensor]:
        return latents.split(max(1, _PIXELS_PER_PASS // (64 * latents.shape[-1] * latents.shape[-2])))

    def _decoded(self, latents: Tensor) -> Tensor:
        network = self.on(latents.device)
        with without_autocast(latents.device):
            # A video autoencoder's own method copies every layer's input for the next frame.
            if takes_frames(network) and not network.config.get("patch_size"):
                return Decoder(network)(latents.to(self.dtype))[:, :3]
            images = network.decode(self._framed(latents), return_dict=False)[0].flatten(1, -3)[:, :3]
            return 2 * images - 1 if self.is_rae else images


def takes_frames(autoencoder: Any) -> bool:
    return "z_dim" in autoencoder.config  # Those derived from Wan's video autoencoder.
