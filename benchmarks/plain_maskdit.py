"""The baseline: MaskDiT as a competent research script would have it, sharing no model code with the package.

It has fused attention, a fused optimizer, autocast and TF32. It draws its batches from memory, so unlike ours it pays
for no loader.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.turns import DEVICE, Clock, mixed_precision


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, outer: int) -> None:
        super().__init__()
        self.heads = heads
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(outer, 6 * width))

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        m = self.adaLN_modulation(c).chunk(6, dim=1)
        qkv = self.attn["qkv"](modulate(x, m[0], m[1])).reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv.unbind(0)).transpose(1, 2).reshape(x.shape)
        x = x + m[2][:, None] * self.attn["proj"](attended)
        return x + m[5][:, None] * self.mlp["fc2"](F.gelu(self.mlp["fc1"](modulate(x, m[3], m[4])), approximate="tanh"))


class Head(nn.Module):
    def __init__(self, width: int, out: int, outer: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, out)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(outer, 2 * width))

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        return self.linear(modulate(x, *self.adaLN_modulation(c).chunk(2, dim=1)))


class PlainMaskDiT(nn.Module):
    """For 4-channel latents and patches of 2."""

    def __init__(self, side: int, classes: int, size: dict[str, int]) -> None:
        super().__init__()
        d, e, tokens = size["width"], size["decoder_width"], (side // 2) ** 2
        self.pos_embed = nn.Parameter(torch.randn(1, tokens, d), requires_grad=False)
        self.decoder_pos_embed = nn.Parameter(torch.randn(1, tokens, e), requires_grad=False)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, e))
        self.x_embedder = nn.ModuleDict({"proj": nn.Conv2d(4, d, 2, stride=2)})
        self.t_embedder = nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(256, d), nn.SiLU(), nn.Linear(d, d))})
        self.y_embedder = nn.ModuleDict({"embedding_table": nn.Linear(classes, d, bias=False)})
        self.blocks = nn.ModuleList(Block(d, size["heads"], d) for _ in range(size["depth"]))
        self.decoder_layer = Head(d, e, d)
        self.decoder_blocks = nn.ModuleList(Block(e, size["decoder_heads"], d) for _ in range(size["decoder_depth"]))
        self.final_layer = Head(e, 16, d)

    def forward(self, x: Tensor, t: Tensor, y: Tensor, order: Tensor, kept: int) -> Tensor:
        angles = t[:, None] * torch.exp(-math.log(10000) * torch.arange(128, device=x.device) / 128)
        c = self.t_embedder["mlp"](torch.cat([angles.cos(), angles.sin()], 1)) + self.y_embedder["embedding_table"](y)
        h = self.x_embedder["proj"](x).flatten(2).transpose(1, 2) + self.pos_embed
        h = h.gather(1, order[:, :kept, None].expand(-1, -1, h.shape[2]))
        for block in self.blocks:
            h = block(h, c)
        h = self.decoder_layer(h, c)
        h = torch.cat([h, self.mask_token.expand(len(h), order.shape[1] - kept, -1)], 1)
        h = h.gather(1, order.argsort(1)[..., None].expand_as(h)) + self.decoder_pos_embed
        for block in self.decoder_blocks:
            h = block(h, c)
        grid = x.shape[-1] // 2
        return torch.einsum("bhwpqc->bchpwq", self.final_layer(h, c).view(-1, grid, grid, 2, 2, 4)).reshape(x.shape)


def plain_loss(network: nn.Module, clean: Tensor, y: Tensor, sigma: Tensor, noise: Tensor, order: Tensor) -> Tensor:
    kept, s = order.shape[1] // 2, sigma.view(-1, 1, 1, 1)
    noisy, variance = clean + s * noise, s**2 + 0.25
    output = network(noisy / variance.sqrt(), sigma.log() / 4, y, order, kept).float()
    denoised = 0.25 / variance * noisy + 0.5 * s / variance.sqrt() * output
    dropped = (order.argsort(1) >= kept).float()
    errors = F.avg_pool2d((variance / (0.5 * s) ** 2 * (denoised - clean) ** 2).mean(1), 2).flatten(1)
    target = F.unfold(noisy, 2, stride=2)
    target = (target - target.mean(1, keepdim=True)) / (target.var(1, keepdim=True) + 1e-6).sqrt()
    mae = ((F.unfold(denoised, 2, stride=2) - target) ** 2).mean(1)
    return (errors * (1 - dropped)).sum(1) / kept + 0.1 * (mae * dropped).sum(1) / dropped.sum(1)


def latent_batches(batch: int, side: int, classes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Scaled latents and their labels."""
    moments, labels = torch.randn(4 * batch, 8, side, side), torch.randint(classes, (4 * batch,))
    while True:
        chosen = torch.randint(len(labels), (batch,))
        mean, log_variance = moments[chosen].to(DEVICE).chunk(2, dim=1)
        latents = mean + (log_variance.clamp(-30, 20) / 2).exp() * torch.randn_like(mean)
        yield 0.18215 * latents, labels[chosen].to(DEVICE)


def train_with_average(network: nn.Module, loss: Callable[[], Tensor]) -> None:
    average, clock = deepcopy(network).requires_grad_(False), Clock()
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, weight_decay=0, fused=True)
    while True:
        optimizer.zero_grad(set_to_none=True)
        value = loss()
        value.backward()
        optimizer.step()
        with torch.no_grad():
            for smoothed, weight in zip(average.parameters(), network.parameters(), strict=True):
                if weight.requires_grad:
                    smoothed.mul_(0.9999).add_(weight, alpha=1e-4)
        value.item()
        clock.tick(loss)


def train(size: dict[str, int], batch: int, side: int, classes: int, bf16: bool = False) -> None:
    network, batches = PlainMaskDiT(side, classes, size).to(DEVICE), latent_batches(batch, side, classes)

    def loss() -> Tensor:
        clean, labels = next(batches)
        y = F.one_hot(labels, classes) * (torch.rand(batch, 1, device=DEVICE) >= 0.1).float()
        sigma = (torch.randn(batch, device=DEVICE) * 1.2 - 1.2).exp()
        order = torch.rand(batch, (side // 2) ** 2, device=DEVICE).argsort(1)
        with mixed_precision(bf16):
            return plain_loss(network, clean, y, sigma, torch.randn_like(clean), order).mean()

    train_with_average(network, loss)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
