"""The precision of the frozen encoders and decoders, which a verb sets once for all of them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

_halved = ContextVar("halved", default=False)


@contextmanager
def frozen_in_bf16(halved: bool) -> Iterator[None]:
    """Never fp16, in which SDXL's autoencoder and T5 overflow."""
    token = _halved.set(halved)
    try:
        yield
    finally:
        _halved.reset(token)


def placed(network: nn.Module, device: torch.device) -> Any:
    """`network` on `device`. Its weights may now be bf16, and its inputs must follow them."""
    if _halved.get() and device.type == "cuda":
        for parameter in network.parameters():
            parameter.data = parameter.data.bfloat16()
    return network.to(device)


def weight_of(network: nn.Module) -> nn.Parameter:
    """One that shows the network's type and device."""
    return next(network.parameters())


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()
