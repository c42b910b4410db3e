"""Representation alignment (REPA; Yu et al., 2025): a block learns to predict DINOv2's features of the clean image."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.dinov2 import dinov2_input, load_dinov2
from lightning_diffusion.models.frozen import Frozen
from lightning_diffusion.models.pretrained import read_first

_KEY = "model.repa_teacher"


class Teacher(Frozen):
    def __init__(self, name: str, width: int | None) -> None:
        self.name, self.width = name, width or _width_of(name)

    def load(self) -> Any:
        network = load_dinov2(self.name, _KEY)
        if network.config.hidden_size != self.width:
            raise UserError(
                f"{_KEY}={self.name} is {network.config.hidden_size} wide, but model.repa_width={self.width}. "
                "Set model.repa_width=null."
            )
        return network

    @torch.no_grad()
    def __call__(self, pixels: Tensor, grid: int) -> Tensor:
        """Returns features (B, grid², width) of uint8 images, resized so that the teacher's patches match the DiT's."""
        network = self.on(pixels.device)
        x = dinov2_input(pixels, grid * network.config.patch_size)
        return network(x).last_hidden_state[:, -(grid**2) :]  # after the class and register tokens


def _width_of(name: str) -> int:
    from transformers import AutoConfig

    config, _ = read_first(AutoConfig.from_pretrained, name, _KEY, [None])
    if not config.model_type.startswith("dinov2"):
        raise UserError(f"{_KEY}={name} is a {config.model_type} model, not DINOv2.")
    return config.hidden_size


class Projector(nn.Sequential):
    def __init__(self, width: int, hidden: int, teacher_width: int) -> None:
        super().__init__(
            nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, teacher_width)
        )

    def forward(self, input: Tensor) -> Tensor:
        """Returns the projected tokens as float32 unit vectors."""
        return F.normalize(super().forward(input).float(), dim=-1)


def aligned_block(depth: int, index: int | None) -> int:
    """Returns the block to align: by default the eighth, or with up to 12 blocks, the last of the first third."""
    if index is not None and index >= depth:
        raise UserError(f"model.repa_block={index} is not one of the blocks 0 to {depth - 1}.")
    return (7 if depth > 12 else max(0, depth // 3 - 1)) if index is None else index


def alignment_loss(predicted: Tensor, features: Tensor, patches: Tensor | None) -> Tensor:
    """Returns each example's mean negative cosine similarity over the predicted `patches` (None: all)."""
    if patches is not None:
        features = features.take_along_dim(patches[..., None], dim=1)
    return -(predicted * F.normalize(features.float(), dim=-1)).sum(-1).mean(1)
