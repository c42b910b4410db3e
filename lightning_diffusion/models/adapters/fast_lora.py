"""A faster forward pass for peft's LoRA on a linear layer. peft still holds, merges and saves the weights."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor


class FastLoraLinear(lora.Linear):
    """Computes W·x + B·(s·A·x), with fewer passes over the activations than peft makes.

    The scale s multiplies the narrow A·x instead of the wide output, and under autocast `x` is not copied to float32.
    The adapter runs before the base: activation checkpointing repeats a block only up to the last tensor that the
    backward pass needs, and so it can leave out the block's last large product.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or self.lora_variant or len(self.active_adapters) != 1:
            return super().forward(x, *args, **kwargs)
        name = self.active_adapters[0]
        down, up = self.lora_A[name], self.lora_B[name]
        if torch.is_autocast_enabled(x.device.type):  # Cast once, for the adapter and the base.
            x = adapted = x.to(torch.get_autocast_dtype(x.device.type))
        else:
            adapted = x.to(down.weight.dtype)
        update = up(down(self.lora_dropout[name](adapted)) * self.scaling[name])
        result = self.base_layer(x, *args, **kwargs)
        return update.add_(result).to(result.dtype)
