"""An operator's output shapes and FLOPs, from its arguments' shapes. Results are cached, since layers repeat."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
# For each attention operator: the index of its query argument, and its number of matrix products.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 5),
}
_META = torch.device("meta")


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def storage_bytes(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        flat = torch.empty(self.storage_bytes // self.dtype.itemsize, dtype=self.dtype, device=_META)
        return flat.as_strided(self.shape, self.strides, self.offset)


class Outcome(NamedTuple):
    result: Any  # with a TensorLayout for each tensor
    flops: int


def outcome(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
    """Returns the output layouts and FLOPs of an operator call. The operator must not write to its arguments."""
    return _outcome(operator, _described(args), tuple(kwargs), _described(list(kwargs.values())))


def rebuilt(value: Any, make: Callable[[TensorLayout], Any]) -> Any:
    if isinstance(value, TensorLayout):
        return make(value)
    if isinstance(value, _Number):
        return value.value
    return tuple(rebuilt(item, make) for item in value) if isinstance(value, tuple) else value


class _Number(NamedTuple):
    """A number with its type, as a cache key. 1, 1.0 and True are equal keys, but give results of different dtypes."""

    kind: type
    value: float


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorLayout.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, float | bool):
        return _Number(type(value), value)
    return _META if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value


@cache
def _outcome(operator: Any, args: Any, names: tuple[str, ...], values: Any) -> Outcome:
    args, kwargs = (
        rebuilt(args, TensorLayout.on_meta),
        dict(zip(names, rebuilt(values, TensorLayout.on_meta), strict=True)),
    )
    kwargs.pop("pin_memory", None)
    result, packet, flops = operator(*args, **kwargs), operator.overloadpacket, 0
    if packet in _ATTENTION:
        place, products = _ATTENTION[packet]
        flops = 2 * products * args[place].numel() * args[place + 1].shape[2]
    elif packet is aten._int_mm:
        flops = 2 * args[0].numel() * args[1].shape[1]
    elif packet in flop_registry:
        flops = flop_registry[packet](*args, **kwargs, out_val=result)
    return Outcome(_described(result), flops)
