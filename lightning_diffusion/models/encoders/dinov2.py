"""DINOv2 (Oquab et al., 2023), whose features score images and are REPA's alignment target."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.pretrained import load_pretrained


def load_dinov2(model: str, key: str) -> Any:
    from transformers import AutoModel

    network = load_pretrained(AutoModel, model, key)
    if not network.config.model_type.startswith("dinov2"):
        raise UserError(f"{key}={model} is a {network.config.model_type} model, not DINOv2.")
    return network.float().eval()


def dinov2_input(pixels: Tensor, size: int) -> Tensor:
    """Resizes uint8 grey or colour images, and applies ImageNet's normalisation."""
    x = F.interpolate(pixels.expand(-1, 3, -1, -1) / 255, (size, size), mode="bicubic", antialias=True).clamp(0, 1)
    return imagenet_normalized(x)


def imagenet_normalized(images: Tensor) -> Tensor:
    """Standardises grey or colour images on a scale of 0 to 1 by ImageNet's statistics. The result has 3 channels."""
    constants = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    mean, deviation = constants.to(images.device, non_blocking=images.is_cuda)[..., None, None]
    return (images - mean) / deviation
