"""The parts of the 1-D UNet. Features are (batch, channels, frames)."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional


class Pointwise(nn.Conv1d):
    """A 1×1 convolution as a matrix product, which costs a CPU much less to set up."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(channels, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(cast(Tensor, self.bias)[:, None], self.weight[..., 0].expand(len(x), -1, -1), x)


class Stem(nn.ModuleList):
    """The input layer: convolutions over 3, 7 and 15 frames, with a half, a quarter and the rest of the width."""

    def __init__(self, channels: int, width: int) -> None:
        shares = zip((3, 7, 15), (width // 2, width // 4, width - width // 2 - width // 4), strict=True)
        super().__init__(nn.Conv1d(channels, share, kernel, padding=kernel // 2) for kernel, share in shares)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([convolution(x) for convolution in self], 1)


class Gate(nn.Module):
    """A channel gate, which computes a scale for each channel from an attention-weighted mean over time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(8, width // 2)
        self.weigh = Pointwise(width, 1)
        self.scale = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return self.scale(self.weigh(x).softmax(2) @ x.mT).mT


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, width: int, conditioning: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(conditioning, 2 * width) if conditioning else None
        self.conv1, self.norm1 = nn.Conv1d(channels, width, 3, padding=1), nn.GroupNorm(1, width)
        self.conv2, self.norm2 = nn.Conv1d(width, width, 3, padding=1), nn.GroupNorm(1, width)
        self.gate = Gate(width)
        self.shortcut = Pointwise(channels, width) if channels != width else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor | None) -> Tensor:
        """Applies the block. The caller has already applied SiLU to `condition`, once for all blocks."""
        h = self.norm1(self.conv1(x))
        if self.modulation is not None:
            scale, shift = self.modulation(condition)[..., None].chunk(2, 1)
            h = torch.addcmul(shift, h, 1 + scale)
        h = functional.silu(self.norm2(self.conv2(functional.silu(h))))
        return torch.addcmul(self.shortcut(x), h, self.gate(h))


def rotation(frames: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns RoPE's cosines and signed sines as float32 (frames, 1, width). Positions are frames at any length."""
    rates = 10_000 ** -(torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)
    angles = torch.arange(frames, device=device, dtype=torch.float32)[:, None, None] * rates
    return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 2)


class TransformerBlock(nn.Module):
    """A transformer block with multi-query attention: all query heads share one head of keys and values."""

    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.norm = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, heads * head_width, bias=False)
        self.to_kv = nn.Linear(width, 2 * head_width, bias=False)
        self.to_out = nn.Linear(heads * head_width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        x = self.norm(x.mT)
        (batch, frames, _), width = x.shape, self.head_width
        cos, sin = rotation(frames, width, x.device)
        key, value = self.to_kv(x)[:, :, None].chunk(2, 3)
        parts = (self.to_q(x).view(batch, frames, -1, width), key)
        query, key = ((part * cos + part.roll(width // 2, 3) * sin).to(value.dtype) for part in parts)
        # With the heads laid along the queries, every fused kernel applies and no key is copied.
        mixed = functional.scaled_dot_product_attention(*(t.reshape(batch, 1, -1, width) for t in (query, key, value)))
        x = x + self.to_out(mixed.reshape(batch, frames, -1))
        return (x + self.feed_forward(x)).mT


class Halve(nn.Conv1d):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__(channels, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        # Reflected by hand: the padding function has no deterministic gradient on CUDA.
        return super().forward(torch.cat([x, x[..., -2:-1]], 2))


class Double(nn.Conv1d):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__(channels, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[..., None].expand(-1, -1, -1, 2).flatten(2))


class Widen(nn.Module):
    """The last level's resampler, which keeps the length."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.wide, self.narrow = nn.Conv1d(channels, width, 3, padding=1), Pointwise(channels, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x) + self.narrow(x)
