"""A frozen linear layer whose weight is unpacked for each product, and never kept for the backward pass."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.models.packing import Packing, Quantization


class PackedLinear(nn.Linear):
    packing: Packing
    packed: Tensor
    fetch: Callable[[], Tensor] | None = None  # in the place of `packed`, for a block that is swapped

    @classmethod
    def convert(cls, layer: nn.Linear, kind: Quantization) -> "PackedLinear":
        """Converts `layer` to a `PackedLinear` in place, so that adapters and blocks keep their reference to it."""
        weight = layer.weight.detach()
        del layer.weight
        layer.__class__ = cls
        self = cast(PackedLinear, layer)
        # NF4 has two values in a byte.
        kind = "int8" if kind == "nf4" and layer.in_features % 2 else kind
        self.packing = Packing(kind, layer.out_features, layer.in_features, weight.dtype)
        self.register_buffer("packed", self.packing.pack(weight), persistent=False)
        return self

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """Returns the unpacked weight, which is valid only until another swapped block is fetched."""
        return self.packing.unpack(self.fetch() if self.fetch else self.packed, dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        weight = self.unpacked(self.packing.dtype)
        return weight.clone() if self.packing.kind == "none" else weight

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if torch.compiler.is_compiling():  # Left to itself, the compiler would keep the unpacked weight.
            return functional.linear(x, checkpoint(self.unpacked, x.dtype, use_reentrant=False), self.bias)
        return _Product.apply(x, self.bias, self.unpacked)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, unpacked: Callable[[torch.dtype], Tensor]) -> Tensor:
        ctx.unpacked = unpacked
        return functional.linear(x, unpacked(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = gradient.reshape(-1, gradient.shape[-1]).mm(ctx.unpacked(gradient.dtype))
        return rows.view(*gradient.shape[:-1], -1), None, None
