"""A text-conditional UNet trained from scratch on latents, with zero terminal SNR (Lin et al., 2024)."""

from lightning_diffusion.recipes.text_to_image.latent_unet.datamodule import LatentUNetData
from lightning_diffusion.recipes.text_to_image.latent_unet.module import LatentUNetModule

__all__ = ["LatentUNetData", "LatentUNetModule"]
