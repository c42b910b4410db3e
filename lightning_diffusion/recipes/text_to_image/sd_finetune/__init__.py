"""Fine-tuning Stable Diffusion 1.x, 2.x and XL, whole or through adapters."""

from lightning_diffusion.recipes.text_to_image.sd_finetune.datamodule import SDFinetuneData
from lightning_diffusion.recipes.text_to_image.sd_finetune.module import SDFinetuneModule

__all__ = ["SDFinetuneData", "SDFinetuneModule"]
