"""DoRA's forward pass (Liu et al., 2024) in a form that compiles. peft's own breaks the graph at every layer."""

from typing import Any

import torch
from torch import Tensor


class CompilableDoRA:
    """Stands in for one of peft's DoRA variants, which still does everything else."""

    def __init__(self, variant: Any) -> None:
        self.variant = variant
        for name in ("init", "merge_safe", "merge_unsafe", "unmerge", "supports_lora_conversion"):
            if hasattr(variant, name):
                setattr(self, name, getattr(variant, name))

    def forward(self, module: Any, active_adapter: str, x: Tensor, result: Tensor, **options: Any) -> Tensor:
        """m·(W + s·B·A)·x / ‖W + s·B·A‖ + bias, from `result` = W·x + bias. The norm has no gradient."""
        if not torch.compiler.is_compiling():
            return self.variant.forward(module, active_adapter=active_adapter, x=x, result=result, **options)
        base, scale = module.base_layer, module.scaling[active_adapter]
        down, up = module.lora_A[active_adapter], module.lora_B[active_adapter]
        adapted = base.weight.flatten(1) + scale * (up.weight.flatten(1) @ down.weight.flatten(1))
        channels = (-1, *[1] * (base.weight.ndim - 2))
        gain = (module.lora_magnitude_vector[active_adapter].weight.flatten() / adapted.detach().norm(dim=1)).view(
            channels
        )
        unbiased = result if base.bias is None else result - base.bias.view(channels)
        return result + (gain - 1) * unbiased + gain * scale * up(down(x))
