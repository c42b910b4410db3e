"""Tensors without values, for counting memory and FLOPs.

The meta device has no autocast, and fake CUDA tensors have no backward pass without a driver. So these tensors claim to
be on the CPU: on `cpu:0` if they stand for GPU tensors, and on plain `cpu` if they stand for host tensors.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_diffusion.planning.shapes import TensorLayout, aten, outcome, rebuilt

CARD, HOST = torch.device("cpu", 0), torch.device("cpu")


class Gauge:
    def __init__(self) -> None:
        self.now = self.peak = 0

    def restart(self) -> None:
        self.peak = self.now


class _Storage:
    def __init__(self, gauge: Gauge, size: int) -> None:
        self.gauge, self.size = gauge, size
        gauge.now += size
        gauge.peak = max(gauge.peak, gauge.now)

    def __del__(self) -> None:
        self.gauge.now -= self.size


class Traced(Tensor):
    """A tensor that has a layout and a counted size, but no data. Reading its values gives ones."""

    held: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layout: TensorLayout, device: torch.device, held: _Storage) -> "Traced":
        shape, strides, offset, dtype = layout
        self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("A traced tensor was used after its trace.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.shape)}, {self.dtype}, {self.device})"

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return torch.ones((), dtype=self.dtype).expand(self.shape).numpy()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        cast(Any, Tensor.data).__set__(self, value)
        self.held = cast(Traced, value).held


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.card, self.host = Gauge(), Gauge()
        self.flops: Counter[torch.dtype] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard costs as much as an operator.

    @contextmanager
    def active(self) -> Iterator[None]:
        """Traces operators within the block, where `.to(CARD)` turns a real or meta tensor into a traced one."""
        overwriting = torch.__future__.get_overwrite_module_params_on_conversion()
        torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` cannot change a tensor's class.
        try:
            with self:
                yield
        finally:
            torch.__future__.set_overwrite_module_params_on_conversion(overwriting)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        device, traced = kwargs.get("device"), list(_traced([*args, *kwargs.values()])) if types else []
        if not traced and device != CARD:
            return func(*args, **kwargs)
        kind = _kind(func)
        if kind == "reads":
            return True if func is aten.equal.default or args[0].dtype == torch.bool else 1
        if kind == "reshapes in place":
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        if kind == "writes":
            return kwargs.get("out", args[0]) if func._schema.returns else None
        result, flops = outcome(func, args, kwargs)
        if flops:
            self.flops[traced[0].dtype] += flops
        if kind == "views":
            return rebuilt(result, lambda layout: Traced(layout, traced[0].device, traced[0].held))
        on_card = device == CARD if device else any(tensor.held.gauge is self.card for tensor in traced)
        device, gauge = (CARD, self.card) if on_card else (HOST, self.host)
        return rebuilt(result, lambda layout: Traced(layout, device, _Storage(gauge, layout.storage_bytes)))


def _traced(values: Any) -> Iterator[Traced]:
    for value in values:
        if isinstance(value, Traced):
            yield value
        elif isinstance(value, list | tuple):
            yield from _traced(value)


@cache
def _kind(operator: Any) -> str:
    if operator in (aten._local_scalar_dense.default, aten.equal.default):
        return "reads"
    if torch.Tag.inplace_view in operator.tags:
        return "reshapes in place"
    if operator._schema.is_mutable:
        return "writes"
    return "views" if operator.is_view or operator is aten._unsafe_view.default else "makes"
