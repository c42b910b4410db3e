"""The transformer block: DiT's, with any of RMSNorm, SwiGLU, RoPE, query/key normalisation and Mix-FFN."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_diffusion.recipes.maskdit.architecture import Architecture
from lightning_diffusion.recipes.maskdit.layers import Modulation, modulate, normalize

_FEW_TOKENS = 256  # Up to here, the attention matrix is a small part of a block's activations.


def rotary_table(grid: int, head_width: int, leading: int = 0) -> Tensor:
    """Returns the RoPE table (tokens, head_width/2, 2): cos and sin of [col·ω, row·ω], ω_i = 100^(−4i/head_width).

    The `leading` tokens have no position in the image, and are not rotated.
    """
    omega = 100 ** (-torch.arange(head_width // 4, dtype=torch.float64) * 4 / head_width)
    index = torch.arange(grid * grid)[:, None]
    angles = F.pad(torch.cat([index % grid * omega, index // grid * omega], dim=1), (0, 0, leading, 0))
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Applies RoPE: rotates each pair of adjacent channels of (B, tokens, heads, width) by rows of `rotary_table`."""
    pairs, rope = x.float().unflatten(-1, (-1, 2)), rope.unsqueeze(-3)
    if torch.compiler.is_compiling():  # torch.compile cannot fuse complex numbers; eagerly, they take one pass.
        (first, second), (cos, sin) = pairs.unbind(-1), rope.unbind(-1)
        turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))
    return turned.flatten(-2).to(x.dtype)


def gelu(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and x.is_cpu:  # The same function, without tanh, which is slow there.
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    return F.gelu(x, approximate="tanh")


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Returns scaled dot-product attention over tensors of shape (B, heads, tokens, width)."""
    # On a CPU the fused kernel's backward pass is slow in bf16. (`plan` traces a GPU's tensors as cpu:0.)
    on_cpu = query.is_cpu and query.device.index is None
    if on_cpu and query.dtype == torch.bfloat16 and query.requires_grad and query.shape[2] <= _FEW_TOKENS:
        return (query * query.shape[3] ** -0.5 @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qk_norm: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.qk_gain = nn.Parameter(torch.ones(width // heads)) if qk_norm else None

    def forward(self, x: Tensor, rope: Tensor | None) -> Tensor:
        # Unbinding before transposing lets the backward pass stack the three gradients without a second copy.
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if self.qk_gain is not None:
            # One gain is enough, since only the product of the query's gain and the key's matters.
            query, key = (normalize(query, rms=True) * self.qk_gain).to(value.dtype), normalize(key, rms=True)
        if rope is not None:
            query, key = rotate(query, rope), rotate(key, rope)
        attended = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        return self.proj(attended.transpose(1, 2).flatten(2))


class DepthwiseConv(nn.Module):
    """Adds a depthwise 3×3 convolution over the grid of tokens, as SegFormer's Mix-FFN does (Xie et al., 2021)."""

    def __init__(self, width: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        # No Conv2d, whose kernels Muon would orthogonalise against one another.
        self.kernel = nn.Parameter(torch.empty(width, 3, 3).uniform_(-1 / 3, 1 / 3))

    def forward(self, x: Tensor, patches: Tensor | None) -> Tensor:
        """`patches` are the tokens' places in the grid, if some are missing. The missing ones count as zeros."""
        batch, _, width = x.shape
        rows = None if patches is None else patches[..., None].expand_as(x)
        whole = x if rows is None else x.new_zeros(batch, self.grid**2, width).scatter(1, rows, x)
        image = whole.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)
        mixed = F.conv2d(image, self.kernel[:, None], padding=1, groups=width).permute(0, 2, 3, 1).flatten(1, 2)
        return x + (mixed if rows is None else mixed.gather(1, rows))


class FeedForward(nn.Module):
    """The block's MLP. SwiGLU's hidden width is 8/3·`width`, rounded up to a multiple of 16, for as many weights."""

    def __init__(self, width: int, shape: Architecture) -> None:
        super().__init__()
        self.swiglu = shape.swiglu
        hidden = 16 * -(-width // 6) if self.swiglu else 4 * width
        self.fc1 = nn.Linear(width, 2 * hidden if self.swiglu else hidden)
        self.fc2 = nn.Linear(hidden, width)
        self.conv = DepthwiseConv(hidden, shape.grid) if shape.mix_ffn else None

    def forward(self, x: Tensor, patches: Tensor | None = None) -> Tensor:
        if self.swiglu:
            gate, value = self.fc1(x).chunk(2, dim=-1)
            hidden = F.silu(gate) * value
        else:
            hidden = gelu(self.fc1(x))
        return self.fc2(hidden if self.conv is None else self.conv(hidden, patches))


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int, shape: Architecture) -> None:
        super().__init__()
        self.rms = shape.rms_norm
        self.attn = Attention(width, heads, shape.qk_norm)
        self.mlp = FeedForward(width, shape)
        self.adaLN_modulation = Modulation(shape.width, width, 6)

    def forward(
        self,
        x: Tensor,
        condition: Tensor,
        rope: Tensor | None = None,
        exact: bool = False,
        patches: Tensor | None = None,
    ) -> Tensor:
        """Applies the block. `exact` runs it in fp32 despite autocast, provided that its weights are stored in fp32."""
        if exact and self.attn.qkv.weight.dtype == torch.float32:
            with torch.autocast(x.device.type, enabled=False):
                return self._compute(x.float(), condition.float(), rope, patches)
        return self._compute(x, condition, rope, patches)

    def _compute(self, x: Tensor, condition: Tensor, rope: Tensor | None, patches: Tensor | None) -> Tensor:
        shift_1, scale_1, gate_1, shift_2, scale_2, gate_2 = self.adaLN_modulation(condition)
        x = torch.addcmul(x, gate_1, self.attn(modulate(x, shift_1, scale_1, self.rms), rope))
        return torch.addcmul(x, gate_2, self.mlp(modulate(x, shift_2, scale_2, self.rms), patches))
