"""diffusers' `UNet2DConditionModel`, which Stable Diffusion and the latent UNet share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families.base import ModelFamily


class ConditionalUNet(ModelFamily):
    def denoise(self, network: Any, x: Tensor, time: Tensor, condition: Condition) -> Tensor:
        added = None
        if "pooled" in condition:  # SDXL
            added = {"text_embeds": condition["pooled"], "time_ids": condition["sizes"].float()}
        return network(x, time, condition["hidden"].float(), added_cond_kwargs=added, return_dict=False)[0].float()

    def blocks(self, network: nn.Module) -> list[nn.Module]:
        kinds = ("ResnetBlock2D", "BasicTransformerBlock", "CLIPEncoderLayer")
        return [part for part in network.modules() if type(part).__name__ in kinds]

    def batch_conditions(self, conditions: Sequence[Condition], device: torch.device) -> Condition:
        names = [name for name in conditions[0] if name != "sizes"]
        return {name: torch.cat([condition[name].to(device).float() for condition in conditions]) for name in names}
