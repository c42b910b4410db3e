"""The autoencoder of a flow transformer, whose latents are folded into tokens of 16×16 pixels and normalised."""

from functools import cached_property

import torch
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.autoencoder import Autoencoder

TOKEN_SIDE = 16


class TokenAutoencoder(Autoencoder):
    @cached_property
    def patch(self) -> int:
        """The latents along a token's side."""
        network = self.network
        levels = network.config.get("block_out_channels")
        factor = 2 ** (len(levels) - 1) if levels else getattr(network, "spatial_compression_ratio", 0)
        if factor not in (1, 2, 4, 8, 16) or not hasattr(network, "post_quant_conv"):
            raise UserError(f"{self.key}={self.name} is not a KL autoencoder that shrinks pictures 16 times or less.")
        return TOKEN_SIDE // factor

    @cached_property
    def token_width(self) -> int:
        return self.patch**2 * (self.network.config.get("z_dim") or self.network.config.latent_channels)

    def token_statistics(self) -> tuple[Tensor, ...]:
        """The mean and deviation of each of a token's values, shaped (width, 1, 1)."""
        network, space = self.network, self.latent_space()
        if hasattr(network, "bn"):
            both = network.bn.running_mean, (network.bn.running_var + network.config.batch_norm_eps).sqrt()
        else:
            both = torch.tensor(space.shift), 1 / torch.tensor(space.scale)
        return tuple(x.repeat_interleave(self.token_width // len(x))[:, None, None] for x in both)
