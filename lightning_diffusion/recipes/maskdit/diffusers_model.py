"""The network as a diffusers model. An export carries this file, joined with those that it imports."""

from typing import Any

from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from lightning_diffusion.recipes.maskdit.architecture import Architecture
from lightning_diffusion.recipes.maskdit.convnet import ConvNet
from lightning_diffusion.recipes.maskdit.network import MaskDiT


class MaskDiTModel(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, architecture: dict[str, Any], convolutional: bool = False) -> None:
        super().__init__()
        self.model = ConvNet(**architecture) if convolutional else MaskDiT(Architecture(**architecture))

    def forward(self, x: Tensor, time: Tensor, labels: Tensor, internal_guidance: float = 1.0) -> Tensor:
        """Returns the float32 prediction, with internal guidance applied. Label −1 is the null class."""
        if internal_guidance == 1:
            return self.model(x, time, labels).float()
        if not (hasattr(self.model, "early_layer") or hasattr(self.model, "early_head")):
            raise ValueError("This model was trained without the early output that internal_guidance needs.")
        final, early = self.model(x, time, labels, early=True).float()
        return early.lerp(final, internal_guidance)
