"""A frozen linear layer with a packed weight. It multiplies in int8, or else unpacks the weight for each product."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.models import int8
from lightning_diffusion.models.frozen import without_autocast
from lightning_diffusion.models.packing import Packing, Quantization


class PackedLinear(nn.Linear):
    packing: Packing
    packed: Tensor
    rotation: Tensor | None  # of the input, if the packed weight is rotated for int8 products
    fetch: Callable[[], Tensor] | None = None  # in the place of `packed`, for a block that is swapped
    int8_products: bool | None = None  # None leaves the choice to the device

    @classmethod
    def convert(cls, layer: nn.Linear, kind: Quantization) -> "PackedLinear":
        """Converts `layer` to a `PackedLinear` in place, so that adapters and blocks keep their reference to it."""
        weight, rotation = layer.weight.detach(), None
        del layer.weight
        layer.__class__ = cls
        self = cast(PackedLinear, layer)
        if kind == "int8" and int8.suits_int8(layer.in_features, layer.out_features):
            rotation = int8.hadamard(layer.in_features).to(weight.device, torch.bfloat16)
        if kind == "int8_weights" or (kind == "nf4" and layer.in_features % 2):  # NF4 has two values in a byte.
            kind = "int8"
        self.packing = Packing(kind, layer.out_features, layer.in_features, weight.dtype)
        self.register_buffer("rotation", rotation, persistent=False)
        self.register_buffer("packed", self.packing.pack(weight, rotation), persistent=False)
        return self

    def stored(self) -> Tensor:
        """Returns the packed weight, which is valid only until another swapped block is fetched."""
        return self.fetch() if self.fetch else self.packed

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.packing.unpack(self.stored(), dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self.rotation is not None:
            with without_autocast(self.rotation.device):
                return int8.rotate(self.unpacked(self.packing.dtype), self.rotation)
        weight = self.unpacked(self.packing.dtype)
        return weight.clone() if self.packing.kind == "none" else weight

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if self.rotation is not None:
            x = int8.rotate(x, self.rotation)
            if self._multiplies_in_int8(x):
                packed = None if self.fetch else self.packed
                y = _Int8Product.apply(x.flatten(0, -2), packed, self.fetch, self.packing)
                return (y if self.bias is None else y + self.bias.to(y.dtype)).unflatten(0, x.shape[:-1])
        if torch.compiler.is_compiling():  # Left to itself, the compiler would keep the unpacked weight.
            return functional.linear(x, checkpoint(self.unpacked, x.dtype, use_reentrant=False), self.bias)
        return _UnpackedProduct.apply(x, self.bias, self.unpacked)

    def _multiplies_in_int8(self, x: Tensor) -> bool:
        # An input without a token axis is a modulation. Its rounding would reach every token, and save no time.
        if x.ndim < 3:
            return False
        return int8.is_fast_in_int8(x.device) if self.int8_products is None else self.int8_products


class _Int8Product(torch.autograd.Function):
    """A product in int8 in both passes. The weight is `packed`, or for a swapped block what `fetch` returns."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor | None, fetch: Any, packing: Packing) -> Tensor:
        # Not `save_for_backward`, which would make activation checkpointing repeat a block's last product.
        ctx.packed, ctx.fetch, ctx.packing = packed, fetch, packing
        return int8.linear(x, *packing.values_and_scales(fetch() if packed is None else packed))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        packed = ctx.fetch() if ctx.packed is None else ctx.packed
        return int8.input_gradient(gradient, *ctx.packing.values_and_scales(packed)), None, None, None


class _UnpackedProduct(torch.autograd.Function):
    """A product that unpacks the weight again in the backward pass, instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, unpacked: Callable[[torch.dtype], Tensor]) -> Tensor:
        ctx.unpacked = unpacked
        return functional.linear(x, unpacked(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = gradient.reshape(-1, gradient.shape[-1]).mm(ctx.unpacked(gradient.dtype))
        return rows.view(*gradient.shape[:-1], -1), None, None
