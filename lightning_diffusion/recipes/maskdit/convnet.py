"""A convolutional U-Net for `model.network`. On small images it learns several times as fast as a transformer."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_diffusion.errors import UserError

_FREQUENCIES = 32


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _channel_norm(x: Tensor) -> Tensor:
    """Layer-normalises each pixel over its channels, which needs no copy in the channels-last memory format."""
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2)


class ConvBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = _zeroed(nn.Conv2d(width, width, 3, padding=1))

    def forward(self, x: Tensor, modulation: Tensor) -> Tensor:
        shift, scale = modulation[:, None, None].chunk(2, dim=-1)
        hidden = self.first(F.silu(_channel_norm(x))).permute(0, 2, 3, 1)
        return x + self.second(F.silu(torch.addcmul(shift, hidden, 1 + scale)).permute(0, 3, 1, 2))


class ConvNet(nn.Module):
    """A U-Net whose first level has a position for each `patch`² pixels, and whose further levels each halve the side.

    A level has `depths` blocks on the way down and as many on the way up. With `early`, a second output layer follows
    the way down, for internal guidance.
    """

    def __init__(
        self,
        channels: int,
        resolution: int,
        classes: int,
        widths: Sequence[int] = (32, 64),
        depths: Sequence[int] = (1, 1),
        patch: int = 2,
        condition_width: int = 64,
        early: bool = False,
    ) -> None:
        super().__init__()
        if not widths or len(widths) != len(depths) or min(*widths, *depths, patch, condition_width) < 1:
            raise UserError("model.network needs as many widths as depths, and all of its sizes above 0.")
        self.patch, self.depths, self.stride = patch, list(depths), patch * 2 ** (len(widths) - 1)
        if resolution % self.stride:
            raise UserError(
                f"model.network shrinks its input {self.stride} times, which does not divide a side of {resolution}. "
                "Change data.resolution, or its patch or count of widths."
            )
        down = [width for width, depth in zip(widths, depths, strict=True) for _ in range(depth)]
        self.modulation_widths = [2 * width for width in (*down, *reversed(down))]
        self.time = nn.Sequential(
            nn.Linear(2 * _FREQUENCIES, condition_width), nn.SiLU(), nn.Linear(condition_width, condition_width)
        )
        self.label = nn.Embedding(classes + 1, condition_width)
        # One linear layer computes the modulation of all blocks, and Muon leaves it to AdamW.
        self.modulation = _zeroed(nn.Linear(condition_width, sum(self.modulation_widths)))
        self.stem = nn.Conv2d(channels * patch**2, widths[0], 3, padding=1)
        self.positions = nn.Parameter(torch.zeros(*[resolution // self.stride] * 2, widths[-1]))
        self.blocks = nn.ModuleList(ConvBlock(width // 2) for width in self.modulation_widths)
        self.shrink = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.enlarge = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(widths))
        self.head = _zeroed(nn.Conv2d(widths[0], channels * patch**2, 3, padding=1))
        if early:
            self.early_head = _zeroed(nn.Conv2d(widths[-1], channels * self.stride**2, 3, padding=1))

    def forward(self, x: Tensor, time: Tensor, labels: Tensor, early: bool = False) -> Tensor:
        """Returns the prediction, stacked with the early output if `early`. Label −1 is the null class."""
        dtype, last = self.stem.weight.dtype, len(self.depths) - 1
        angles = time.float()[:, None] * torch.linspace(3, -2, _FREQUENCIES, device=x.device).exp()
        condition = self.time(torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)) + self.label(labels + 1)
        blocks = zip(self.blocks, self.modulation(F.silu(condition)).split(self.modulation_widths, dim=1), strict=True)

        def through_level(x: Tensor, level: int) -> Tensor:
            for _ in range(self.depths[level]):
                block, modulation = next(blocks)
                x = block(x, modulation)
            return x

        x = self.stem(F.pixel_unshuffle(x.to(dtype), self.patch).contiguous(memory_format=torch.channels_last))
        skips = []
        for level in range(last):
            skips.append(through_level(x, level))
            x = self.shrink[level](skips[-1])
        coarsest = through_level(x + self.positions[None].permute(0, 3, 1, 2), last)
        x = through_level(coarsest, last)
        for level in reversed(range(last)):
            x = through_level(skips[level] + F.pixel_shuffle(self.enlarge[level](x), 2), level)
        output = F.pixel_shuffle(self.head(F.silu(x)), self.patch).contiguous()
        if not early:
            return output
        return torch.stack([output, F.pixel_shuffle(self.early_head(F.silu(coarsest)), self.stride)])
