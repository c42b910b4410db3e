"""CUDA's autocast rules for traced tensors, which would otherwise get the CPU's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
# The operators that diffusion networks use and that torch.amp runs in float32 on CUDA but not on the CPU.
_IN_FLOAT32 = (
    *(aten.layer_norm.default, aten.group_norm.default, aten.rms_norm.default, aten.softmax.int, aten.log_softmax.int),
    *(aten.pow.Tensor_Scalar, aten.rsqrt.default, aten.exp.default, aten.log.default),
    *(aten.upsample_nearest2d.default, aten._upsample_nearest_exact2d.default),
)


def _in_float32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    widened = (x.float() if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize < 4 else x for x in args)
    with torch.autocast("cpu", enabled=False):
        return operator(*widened, **kwargs)


def _promoted(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(x, Tensor) and x.dtype == torch.float32 for x in args):
        return _in_float32(operator, *args, **kwargs)
    with torch.autocast("cpu", enabled=False):
        return operator(*args, **kwargs)


@contextmanager
def cuda_autocast_rules() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        for operator in _IN_FLOAT32:
            library.impl(operator, partial(_in_float32, operator), "AutocastCPU")
        library.impl(aten.addcmul.default, partial(_promoted, aten.addcmul.default), "AutocastCPU")
        yield
    finally:
        library._destroy()
