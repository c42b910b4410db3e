"""LoKr (Yeh et al., 2024), which adds a Kronecker product s·(W₁ ⊗ W₂) to a layer's weight.

peft's own layer forms that product in every pass, at the size of the base's weight. It also has one rule for the
factors' shapes, which the pieces of another trainer's fused layer do not follow.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def smaller_factor(size: int, limit: int) -> int:
    """Returns the largest divisor of `size` up to its square root, and up to `limit` unless that is -1."""
    top = math.isqrt(size) if limit == -1 else min(limit, math.isqrt(size))
    if limit > top and size % limit == 0:
        return size // limit
    return max(divisor for divisor in range(1, top + 1) if size % divisor == 0)


def kronecker(first: Tensor, second: Tensor) -> Tensor:
    """Returns first ⊗ second. A convolution's kernel belongs to `second`."""
    return torch.kron(first.reshape(*first.shape, *[1] * (second.ndim - 2)).contiguous(), second.contiguous())


class LoKrLayer(nn.Module):
    """A frozen linear or convolutional layer with a LoKr whose W₁ has the shape `first`.

    As in LyCORIS, W₂ is a product of two matrices of this `rank`, unless that would save few weights.
    """

    strength = 1.0

    def __init__(self, base_layer: Any, first: tuple[int, int], rank: int, alpha: float) -> None:
        super().__init__()
        self.base_layer, self.rank, self.scale = base_layer, rank, alpha / rank
        outputs, inputs, *kernel = base_layer.weight.shape
        self.second_shape = (outputs // first[0], inputs // first[1], *kernel)
        self.is_whole = rank >= max(self.second_shape[:2]) / 2

        def parameter(*shape: int, is_zero: bool = False) -> nn.Parameter:
            values = torch.zeros(shape, dtype=torch.float32, device=base_layer.weight.device)
            return nn.Parameter(values if is_zero else nn.init.kaiming_uniform_(values, a=math.sqrt(5)))

        self.lokr_w1 = parameter(*first)
        if self.is_whole:
            self.lokr_w2 = parameter(*self.second_shape, is_zero=True)
        else:
            self.lokr_w2_a = parameter(self.second_shape[0], rank)
            self.lokr_w2_b = parameter(rank, math.prod(self.second_shape[1:]), is_zero=True)

    @property
    def weight(self) -> Tensor:
        """The base's weight, from which diffusers' code reads types and devices."""
        return self.base_layer.weight

    def factors(self) -> tuple[Tensor, Tensor]:
        """Returns s·W₁ and W₂."""
        second = self.lokr_w2 if self.is_whole else (self.lokr_w2_a @ self.lokr_w2_b).view(self.second_shape)
        return self.lokr_w1 * (self.scale * self.strength), second

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.factors()
        adapted = x if torch.is_autocast_enabled(x.device.type) else x.to(second.dtype)
        if second.ndim > 2:
            update = self.base_layer._conv_forward(adapted, kronecker(first, second), None)
        else:  # (W₁ ⊗ W₂)·x is W₁·X·W₂ᵀ, where the matrix X has the values of x.
            inner = functional.linear(adapted.unflatten(-1, (first.shape[1], -1)), second)
            update = functional.linear(inner.mT, first).mT.flatten(-2)
        result = self.base_layer(x)
        return (result + update).to(result.dtype)

    @torch.no_grad()
    def merged(self) -> nn.Module:
        """Adds the update to the base's weight, and returns the base's layer."""
        weight = self.base_layer.weight
        weight.data = (weight.float() + kronecker(*self.factors())).to(weight.dtype)
        return self.base_layer


def lokr_layers(network: nn.Module) -> dict[str, LoKrLayer]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, LoKrLayer)}
