"""Fine-tuning rectified-flow transformers, whole or through adapters."""

from lightning_diffusion.recipes.text_to_image.flow_finetune.datamodule import FlowFinetuneData
from lightning_diffusion.recipes.text_to_image.flow_finetune.module import FlowFinetuneModule

__all__ = ["FlowFinetuneData", "FlowFinetuneModule"]
