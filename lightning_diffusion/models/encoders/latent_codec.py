"""Conversion between images and the normalised latents that a denoiser works on."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.autoencoder import Autoencoder, sample_moments

TOKEN_SIDE = 16


class LatentCodec(nn.Module):
    """Folds each `patch`×`patch` square of an autoencoder's latents into one token, and applies (x − shift)·scale.

    `scale` and `shift` have one value, or one for each folded channel. A model that trains on supplied latents may
    have no autoencoder.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        autoencoder: Autoencoder | None,
        scale: Sequence[float] | Tensor,
        shift: Sequence[float] | Tensor,
        patch: int = 1,
        samples_posterior: bool = True,
    ) -> None:
        super().__init__()
        self.autoencoder, self.patch, self.samples_posterior = autoencoder, patch, samples_posterior
        for name, values in (("scale", scale), ("shift", shift)):
            self.register_buffer(name, torch.as_tensor(values).view(-1, 1, 1), persistent=False)

    def normalize(self, latents: Tensor) -> Tensor:
        folded = functional.pixel_unshuffle(latents, self.patch) if self.patch > 1 else latents
        return (folded - self.shift) * self.scale

    def denormalize(self, samples: Tensor) -> Tensor:
        folded = samples / self.scale + self.shift
        return functional.pixel_shuffle(folded, self.patch) if self.patch > 1 else folded

    def latents_of(self, batch: Mapping[str, Tensor], random: ExampleRandom) -> Tensor:
        """Returns the clean latents of a batch, which has the autoencoder's `moments` or else uint8 `pixels`."""
        if "moments" in batch:
            moments = batch["moments"]
        else:
            moments = cast(Autoencoder, self.autoencoder).encode(batch["pixels"])
        if not self.samples_posterior:
            return self.mode_of(moments)
        shape = moments.chunk(2, dim=-3)[0].shape[1:]
        return self.normalize(sample_moments(moments, random.normal("posterior", *shape)))

    def mode_of(self, moments: Tensor) -> Tensor:
        return self.normalize(moments.chunk(2, dim=-3)[0])

    def mask_for(self, latents: Tensor, mask: Tensor) -> Tensor:
        """Shrinks a mask of pixels to `latents`. Within a token, each of the folded latents keeps its own weight."""
        shrunk = functional.avg_pool2d(mask, mask.shape[-1] // (latents.shape[-1] * self.patch))
        if self.patch == 1:
            return shrunk
        return functional.pixel_unshuffle(shrunk, self.patch).repeat(1, latents.shape[1] // self.patch**2, 1, 1)

    def decode(self, samples: Tensor, rounded: bool = True) -> Tensor:
        """Returns the uint8 images of normalised latents."""
        return cast(Autoencoder, self.autoencoder).decode(self.denormalize(samples), rounded)

    def decode_with_gradients(self, samples: Tensor) -> Tensor:
        return cast(Autoencoder, self.autoencoder).decode_with_gradients(self.denormalize(samples))


class TokenAutoencoder(Autoencoder):
    """The autoencoder of a flow transformer, whose tokens each cover 16×16 pixels."""

    @cached_property
    def patch(self) -> int:
        """The side of a token, in latent pixels."""
        network = self.network
        levels = network.config.get("block_out_channels")
        factor = 2 ** (len(levels) - 1) if levels else getattr(network, "spatial_compression_ratio", 0)
        if factor not in (1, 2, 4, 8, 16) or not hasattr(network, "post_quant_conv"):
            raise UserError(f"{self.key}={self.name} is not a KL autoencoder that shrinks pictures 16 times or less.")
        return TOKEN_SIDE // factor

    @cached_property
    def token_width(self) -> int:
        return self.patch**2 * (self.network.config.get("z_dim") or self.network.config.latent_channels)

    def codec(self, samples_posterior: bool = False) -> LatentCodec:
        """Returns the codec that gives each of a token's values a mean of 0 and a deviation of 1."""
        network, space = self.network, self.latent_space()
        if hasattr(network, "bn"):
            shift, deviation = network.bn.running_mean, (network.bn.running_var + network.config.batch_norm_eps).sqrt()
        else:
            shift, deviation = torch.tensor(space.shift), 1 / torch.tensor(space.scale)
        scale, shift = (x.repeat_interleave(self.token_width // len(x)) for x in (1 / deviation, shift))
        return LatentCodec(self, scale, shift, self.patch, samples_posterior)
