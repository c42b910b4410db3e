"""A weight matrix as one run of bytes: as it is, or quantised as torchao does it.

torchao's own tensor classes keep a full-size weight for the backward pass, and neither FSDP nor `plan` can hold them.
So only their values and scales are kept.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_diffusion.models.frozen import without_autocast
from lightning_diffusion.models.int8 import rotate

Quantization = Literal["none", "int8", "int8_weights", "fp8", "nf4"]

_ALIGNMENT = 256
_VALUES_AT_ONCE = 2**22  # Quantising takes several float32 copies of what it is given.
_NF4_BLOCK = 64


@dataclass(frozen=True)
class Packing:
    """A matrix's byte layout. int8 and fp8 have a scale per row, and NF4 (Dettmers et al., 2023) one per 64 values."""

    kind: Quantization
    rows: int
    columns: int
    dtype: torch.dtype  # of the matrix

    @property
    def _block(self) -> int:
        return math.gcd(self.columns, _NF4_BLOCK) if self.kind == "nf4" else self.columns

    @property
    def _layout(self) -> list[tuple[int, torch.dtype]]:
        """The count and type of the values, of the scales, and of NF4's table of the two values in each byte."""
        count = self.rows * self.columns
        if self.kind == "none":
            return [(count, self.dtype)]
        if self.kind == "nf4":
            return [(count // 2, torch.uint8), (count // self._block, torch.bfloat16), (2 * 256, torch.float32)]
        return [(count, torch.int8 if self.kind == "int8" else torch.float8_e4m3fn), (self.rows, torch.float32)]

    @property
    def size(self) -> int:
        return sum(_aligned(count * dtype.itemsize) for count, dtype in self._layout)

    def _parts(self, packed: Tensor) -> list[Tensor]:
        parts, start = [], 0
        for count, dtype in self._layout:
            parts.append(packed[start : start + count * dtype.itemsize].view(dtype))
            start += _aligned(count * dtype.itemsize)
        return parts

    def pack(self, weight: Tensor, rotation: Tensor | None = None) -> Tensor:
        packed = torch.zeros(self.size, dtype=torch.uint8, device=weight.device)
        if weight.is_meta:
            return packed
        values, *rest = self._parts(packed)
        if self.kind == "none":
            values.copy_(weight.flatten())
            return packed
        step = max(1, _VALUES_AT_ONCE // self.columns)
        places = (part.view(self.rows, -1).split(step) for part in (values, rest[0]))
        for rows, *wanted in zip(weight.split(step), *places, strict=True):
            exact = rows.float().contiguous()
            with without_autocast(weight.device):
                found = self._quantized(exact if rotation is None else rotate(exact, rotation))
            for place, part in zip([*wanted, *rest[1:]], found, strict=True):
                place.copy_(part.view_as(place))
        return packed

    def _quantized(self, rows: Tensor) -> tuple[Tensor, ...]:
        from torchao.quantization import Float8Tensor, Int8Tensor, PerRow

        if self.kind == "nf4":
            return _as_nf4(rows.view(-1, self._block))
        if self.kind == "int8":
            scaled = Int8Tensor.from_hp(rows, PerRow())
        else:  # Without a floor, a row of zeros would be divided by zero.
            scaled = Float8Tensor.from_hp(rows, granularity=PerRow(), hp_value_lb=1e-12)
        return scaled.qdata, scaled.scale

    def values_and_scales(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns views of an 8-bit matrix and of its rows' scales."""
        values, scales = self._parts(packed)
        return values.view(self.rows, self.columns), scales

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the matrix in `dtype`. If it is unquantised and already of that dtype, it is a view of `packed`."""
        values, *rest = self._parts(packed)
        matrix = rest[1].view(-1, 2).to(dtype).index_select(0, values.int()) if self.kind == "nf4" else values.to(dtype)
        if rest:
            matrix = matrix.view(-1, self._block).mul_(rest[0][:, None])
        return matrix.view(self.rows, self.columns)


def _as_nf4(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns NF4's bytes, each block's scale, and the two values of each byte. Only the levels are torchao's.

    Its own rounding compares every weight with every level, which takes many minutes for a large model, and it keeps
    the scales in 8 bits.
    """
    from torchao.quantization import to_nf4

    levels = to_nf4(torch.linspace(-1, 1, 2 * _NF4_BLOCK, device=blocks.device), _NF4_BLOCK, 2).nf4
    scales = blocks.abs().amax(1, keepdim=True)
    normalized = (blocks / scales.clamp_min(torch.finfo(scales.dtype).tiny)).flatten()
    codes = torch.zeros_like(normalized, dtype=torch.uint8)
    for middle in ((levels[1:] + levels[:-1]) / 2).tolist():
        codes += (normalized > middle).view(torch.uint8)
    return codes[::2] * 16 + codes[1::2], scales, torch.cartesian_prod(levels, levels)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
