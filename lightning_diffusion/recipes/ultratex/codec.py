"""Converting between views and latent tokens. Each view is encoded and decoded by itself."""

from functools import cached_property

import torch
from torch import Tensor

from lightning_diffusion.files.images import from_pixels, to_pixels
from lightning_diffusion.models.encoders.autoencoder import Decoder, takes_frames
from lightning_diffusion.models.encoders.latent_codec import LatentCodec, TokenAutoencoder
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.models.frozen import Frozen, without_autocast
from lightning_diffusion.recipes.ultratex.backbones import BACKBONES
from lightning_diffusion.recipes.ultratex.canvas import TOKEN_SIDE, Tokens, Views, gather, join, scatter, split


class Codec(TokenAutoencoder):
    """A backbone's own autoencoder, or any other whose latents tile a token's 16 pixels."""

    def __init__(self, backbone: str, pretrained: str, autoencoder: str | None) -> None:
        if autoencoder:
            super().__init__(autoencoder)
        else:
            super().__init__(FAMILIES[backbone](pretrained).source, "vae", "model.pretrained")
        self.background = BACKBONES[backbone].background
        self._backgrounds: dict[int, Tensor] = {}

    @cached_property
    def _codec(self) -> LatentCodec:
        return self.codec()

    @torch.no_grad()
    def _encode(self, x: Tensor) -> Tensor:
        """Encodes one view, (4, R, R) in [−1, 1], to (token width, g, g)."""
        network = self.on(x.device)
        x = x[None, : network.config.get("in_channels", 3)].to(self.dtype)
        with without_autocast(x.device):
            latents = network.encode(x[:, :, None] if takes_frames(network) else x).latent_dist.mode()[0].float()
        return self._codec.to(x.device).normalize(latents.flatten(0, -3))

    def tokens(self, views: Views, cells: Tensor, *, condition: bool) -> Tokens:
        """Encodes the views, and returns the tokens at `cells`.

        Where the autoencoder takes alpha, a condition's is its token mask: the published weights expect that.
        """
        enlarged = views.mask.repeat_interleave(TOKEN_SIDE, 1).repeat_interleave(TOKEN_SIDE, 2)[:, None]
        alpha = enlarged if condition else views.foreground
        x = torch.cat([from_pixels(views.pixels[:, :3]), 2 * alpha.float() - 1], 1)
        return gather(join(torch.stack([self._encode(view) for view in x])), cells)

    def compose(self, tokens: Tokens, side: int) -> Tensor:
        """Returns the whole canvas of tokens, with an encoded plain background wherever `tokens` has none."""
        if side not in self._backgrounds:
            solid = tokens.values.new_full(
                (4, side, side), 1 if self.background == "white" else -1, dtype=torch.float32
            )
            solid[3] = -1
            self._backgrounds[side] = self._encode(solid)
        return scatter(tokens, self._backgrounds[side].to(tokens.values.device).repeat(1, 2, 3))

    def latents(self, canvas: Tensor) -> Tensor:
        """Splits the canvas into the six views' latents, in the scale that the decoder takes."""
        return self._codec.to(canvas.device).denormalize(split(canvas))

    @torch.no_grad()
    def pixels(self, canvas: Tensor, foreground: Tensor, tuned: Frozen | None = None) -> Tensor:
        """Decodes the canvas to uint8 views, (6, 3, R, R), on the CPU and white outside `foreground`."""
        decoder = tuned.on(canvas.device) if tuned else Decoder(self.on(canvas.device))
        views = self.latents(canvas).to((tuned or self).dtype)
        with without_autocast(canvas.device):
            return whitened(torch.cat([decoder(view[None]).float().cpu() for view in views]), foreground)


def whitened(decoded: Tensor, foreground: Tensor) -> Tensor:
    return to_pixels(decoded[:, :3], rounded=True).cpu().masked_fill(~foreground.cpu(), 255)
