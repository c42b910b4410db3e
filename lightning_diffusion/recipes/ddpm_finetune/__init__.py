"""Fine-tuning an unconditional DDPM (Ho, Jain and Abbeel, 2020) that diffusers has as a `UNet2DModel`."""

from lightning_diffusion.recipes.ddpm_finetune.datamodule import DDPMFinetuneData
from lightning_diffusion.recipes.ddpm_finetune.module import DDPMFinetuneModule

__all__ = ["DDPMFinetuneData", "DDPMFinetuneModule"]
