"""The baseline for OsuFusion: its network in the obvious PyTorch, sharing no model code with the package.

It has fused attention, cached rotary tables, autocast and TF32, and draws its batches from memory.
"""

import json
import sys
from functools import cache

import torch
from diffusers import DDIMScheduler
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.turns import DEVICE, Clock, mixed_precision
from lightning_diffusion.recipes.osufusion.audio import BINS


class Residual(nn.Module):
    def __init__(self, channels: int, width: int, outer: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(outer, 2 * width) if outer else None
        self.conv1, self.norm1 = nn.Conv1d(channels, width, 3, padding=1), nn.GroupNorm(1, width)
        self.conv2, self.norm2 = nn.Conv1d(width, width, 3, padding=1), nn.GroupNorm(1, width)
        hidden = max(8, width // 2)
        scale = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width), nn.Sigmoid())
        self.gate = nn.ModuleDict({"weigh": nn.Conv1d(width, 1, 1), "scale": scale})
        self.shortcut = nn.Conv1d(channels, width, 1) if channels != width else nn.Identity()

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        h = self.norm1(self.conv1(x))
        if self.modulation:
            scale, shift = self.modulation(F.silu(c))[..., None].chunk(2, 1)
            h = h * (1 + scale) + shift
        h = F.silu(self.norm2(self.conv2(F.silu(h))))
        pooled = torch.einsum("bit,bct->bc", self.gate["weigh"](h).softmax(2), h)
        return h * self.gate["scale"](pooled)[..., None] + self.shortcut(x)


@cache
def rotary(frames: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = torch.outer(torch.arange(frames), 10_000 ** -(torch.arange(0, width, 2) / width)).repeat(1, 2).to(device)
    return angles.cos(), angles.sin()


def rotated(x: Tensor) -> Tensor:
    (cos, sin), (first, second) = rotary(x.shape[2], x.shape[3], x.device), x.chunk(2, 3)
    return (x * cos + torch.cat([-second, first], 3) * sin).to(x.dtype)


class Transformer(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.to_q = nn.Linear(width, heads * head_width, bias=False)
        self.to_kv = nn.Linear(width, 2 * head_width, bias=False)
        self.to_out = nn.Linear(heads * head_width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        x = self.norm(x.transpose(1, 2))
        query = rotated(self.to_q(x).unflatten(2, (self.heads, -1)).transpose(1, 2))
        key, value = self.to_kv(x)[:, None].chunk(2, 3)
        key, value = (part.repeat(1, self.heads, 1, 1) for part in (rotated(key), value))
        x = x + self.to_out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return (x + self.feed_forward(x)).transpose(1, 2)


class Down(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.pad(input, (0, 1), mode="reflect"))


class Up(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.interpolate(input, scale_factor=2))


class Same(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.wide, self.narrow = nn.Conv1d(channels, width, 3, padding=1), nn.Conv1d(channels, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x) + self.narrow(x)


class Level(nn.Module):
    def __init__(self, layers: list[nn.Module], resampler: nn.Module) -> None:
        super().__init__()
        self.layers, self.resampler = nn.ModuleList(layers), resampler

    def forward(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            x = layer(x, c)
        return self.resampler(x), x


class PlainUNet(nn.Module):
    """For lengths that are multiples of 16."""

    def __init__(self, width: int, depth: int, heads: int, head_width: int) -> None:
        super().__init__()
        w, e = [width, width, 2 * width, 3 * width, 4 * width], 4 * width

        def level(channels: int, inner: int, outer: int, resampler: nn.Module) -> Level:
            pairs = [(Residual(inner, inner, outer), Transformer(inner, heads, head_width)) for _ in range(depth)]
            return Level([Residual(channels, inner, outer), *(layer for pair in pairs for layer in pair)], resampler)

        def down(outer: int) -> nn.ModuleList:
            resamplers = [*(Down(w[n], w[n + 1], 3, 2) for n in range(3)), Same(w[3], w[4])]
            return nn.ModuleList(level(w[n], w[n], outer, resamplers[n]) for n in range(4))

        def stem(channels: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Conv1d(channels, width // d, k, padding=k // 2) for k, d in ((3, 2), (7, 4), (15, 4))
            )

        self.signal_stem, self.audio_stem, self.down, self.audio = stem(6), stem(BINS), down(2 * e), down(0)
        self.time, self.context = (nn.Sequential(nn.Linear(n, e), nn.SiLU(), nn.Linear(e, e)) for n in (e, 5))
        self.no_context = nn.Parameter(torch.randn(e))
        attending = [Transformer(e, heads, head_width) for _ in range(depth)]
        self.middle = Level([Residual(2 * e, e, 2 * e), *attending, Residual(e, e, 2 * e)], nn.Identity())
        resamplers = [Same(w[1], w[0]), *(Up(w[n + 1], w[n], 3, padding=1) for n in (1, 2, 3))]
        self.up = nn.ModuleList(level(w[n + 1] + w[n], w[n + 1], 2 * e, resamplers[n]) for n in (3, 2, 1, 0))
        self.head, self.output = Residual(2 * width, width, 2 * e), nn.Conv1d(width, 6, 1)

    def forward(self, x: Tensor, audio: Tensor, time: Tensor, context: Tensor, dropped: Tensor) -> Tensor:
        half = len(self.no_context) // 2
        angles = time[:, None] * 10_000 ** -(torch.arange(half, device=x.device) / (half - 1))
        context = torch.where(dropped[:, None], self.no_context, self.context(context))
        c, audio = torch.cat([self.time(torch.cat([angles.sin(), angles.cos()], 1)), context], 1), (audio + 3) / 2.5
        audio = torch.cat([convolution(audio) for convolution in self.audio_stem], 1)
        for level in self.audio:
            audio, _ = level(audio, c)
        skips = [x := torch.cat([convolution(x) for convolution in self.signal_stem], 1)]
        for level in self.down:
            x, skip = level(x, c)
            skips.append(skip)
        x, _ = self.middle(torch.cat([x, audio], 1), c)
        for level in self.up:
            x, _ = level(torch.cat([x, skips.pop()], 1), c)
        return self.output(self.head(torch.cat([x, skips.pop()], 1), c))


def train(size: dict[str, int], batch: int, frames: int) -> None:
    network, scheduler, clock = PlainUNet(**size).to(DEVICE), DDIMScheduler(), Clock()
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-5)
    example = torch.randn(batch, 6, frames), torch.randn(batch, BINS, frames), torch.randn(batch, 5)

    def loss() -> Tensor:
        clean, audio, context = (tensor.to(DEVICE) for tensor in example)
        noise, times = torch.randn_like(clean), torch.randint(1000, (batch,), device=DEVICE)
        noisy, dropped = scheduler.add_noise(clean, noise, times), torch.rand(batch, device=DEVICE) < 0.5
        with mixed_precision():
            return F.mse_loss(network(noisy, audio, times, context, dropped).float(), noise)

    while True:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        nn.utils.get_total_norm([weight.grad for weight in network.parameters() if weight.grad is not None]).item()
        optimizer.step()
        value.item()
        clock.tick(loss)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
