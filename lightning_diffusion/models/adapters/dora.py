"""DoRA's forward pass (Liu et al., 2024). peft's own breaks a compiled graph at every layer, and has no strength."""

from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.models.frozen import without_autocast


class CompilableDoRA:
    """A replacement for the forward pass of one of peft's DoRA variants, which still does everything else."""

    strength = 1.0  # how far the layer goes from its base towards the adapted one

    def __init__(self, variant: Any) -> None:
        self.variant = variant
        for name in ("init", "merge_safe", "merge_unsafe", "unmerge", "supports_lora_conversion"):
            if hasattr(variant, name):
                setattr(self, name, getattr(variant, name))

    def forward(self, module: Any, active_adapter: str, x: Tensor, result: Tensor, **options: Any) -> Tensor:
        """Returns m·(W + s·B·A)·x / ‖W + s·B·A‖ + bias, given `result` = W·x + bias. The norm has no gradient."""
        bias, scale = module.base_layer.bias, module.scaling[active_adapter]
        down, up = module.lora_A[active_adapter], module.lora_B[active_adapter]
        channels = (-1, *[1] * (down.weight.ndim - 2))
        magnitude = module.lora_magnitude_vector[active_adapter].weight.flatten()
        gain = (magnitude / adapted_norm(module, active_adapter)).view(channels)
        unbiased = result if bias is None else result - bias.view(channels)
        return result + self.strength * (gain - 1) * unbiased + self.strength * gain * scale * up(down(x))


def adapted_norm(layer: Any, adapter: str) -> Tensor:
    """Returns the norm of each row of W + s·B·A, in float32."""
    up, down = (half[adapter].weight.detach().flatten(1).float() for half in (layer.lora_B, layer.lora_A))
    with without_autocast(up.device):
        weight = layer.base_layer.weight.detach().flatten(1).to(up)
        return torch.addmm(weight, up, down, alpha=layer.scaling[adapter]).norm(dim=1)
