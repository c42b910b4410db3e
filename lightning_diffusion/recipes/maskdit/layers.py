"""The layers around the blocks. Attribute names follow Anima-Lab/MaskDiT's, so that its weights load as they are."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def patchify(x: Tensor, patch: int) -> Tensor:
    """Reshapes (B, C, R, R) to (B, tokens, patch²·C). A token's values are ordered by row, column, then channel."""
    batch, channels, side, _ = x.shape
    grid = side // patch
    x = x.reshape(batch, channels, grid, patch, grid, patch)
    return x.permute(0, 2, 4, 3, 5, 1).reshape(batch, grid * grid, -1)


def unpatchify(tokens: Tensor, patch: int) -> Tensor:
    batch, count, _ = tokens.shape
    grid = math.isqrt(count)
    x = tokens.reshape(batch, grid, grid, patch, patch, -1)
    return x.permute(0, 5, 1, 3, 2, 4).reshape(batch, -1, grid * patch, grid * patch)


def position_table(grid: int, width: int, leading_zeros: int = 0) -> Tensor:
    """Returns (1, tokens, width) of [sin(col·ω), cos(col·ω), sin(row·ω), cos(row·ω)], ω_i = 10000^(−4i/width)."""
    omega = 10000 ** (-torch.arange(width // 4, dtype=torch.float64) * 4 / width)
    index = torch.arange(grid * grid)
    column, row = (index % grid)[:, None] * omega, (index // grid)[:, None] * omega
    table = torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)
    return F.pad(table, (0, 0, leading_zeros, 0)).float()[None]


def normalize(x: Tensor, rms: bool) -> Tensor:
    return (F.rms_norm if rms else F.layer_norm)(x, x.shape[-1:], eps=1e-6)


def modulate(x: Tensor, shift: Tensor, scale: Tensor, rms: bool) -> Tensor:
    return torch.addcmul(shift, normalize(x, rms), 1 + scale)


class Modulation(nn.Sequential):
    """The adaLN layer, which maps the condition to `chunks` shifts, scales or gates of shape (B, 1, width)."""

    def __init__(self, condition_width: int, width: int, chunks: int) -> None:
        super().__init__(nn.SiLU(), nn.Linear(condition_width, chunks * width))
        self.chunks = chunks

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return super().forward(input)[:, None].chunk(self.chunks, dim=-1)


class PatchEmbedding(nn.Module):
    """A strided convolution, applied as a matrix product so that dropped patches cost nothing."""

    def __init__(self, channels: int, patch: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, patch, stride=patch)

    def forward(self, patches: Tensor) -> Tensor:
        weight = self.proj.weight
        channels_first = patches.unflatten(-1, (-1, weight.shape[1])).transpose(-1, -2).flatten(-2)
        return F.linear(channels_first.to(weight.dtype), weight.flatten(1), self.proj.bias)


class TimeEmbedding(nn.Module):
    def __init__(self, width: int, diffusers_frequencies: bool = False) -> None:
        super().__init__()
        self.decay = math.log(10000) / (128 - diffusers_frequencies)
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, time: Tensor) -> Tensor:
        frequencies = torch.exp(-self.decay * torch.arange(128, dtype=torch.float32, device=time.device))
        angles = time.float()[:, None] * frequencies
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1).to(next(self.parameters()).dtype))


class LabelEmbedding(nn.Module):
    """A class embedding with a column per class. Label −1 matches none, which gives the null class a zero vector."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Linear(classes, width, bias=False)

    def forward(self, labels: Tensor) -> Tensor:
        table = self.embedding_table
        one_hot = labels[:, None] == torch.arange(table.in_features, device=labels.device)
        return table(one_hot.to(table.weight.dtype))


class Projection(nn.Module):
    """A modulated linear layer: the bridge to the decoder, and the output layer."""

    def __init__(self, width: int, out_width: int, condition_width: int, rms: bool) -> None:
        super().__init__()
        self.rms = rms
        self.linear = nn.Linear(width, out_width)
        self.adaLN_modulation = Modulation(condition_width, width, 2)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(condition)
        return self.linear(modulate(x, shift, scale, self.rms))
