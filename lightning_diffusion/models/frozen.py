"""Pretrained networks that a recipe runs but does not train."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import nn

from lightning_diffusion.models.pretrained import weights_digest

_halved = ContextVar("halved", default=False)


class Frozen:
    """A network that `loader` gives on first use. It is no Module, so it stays out of checkpoints and optimizers.

    As an attribute of a recipe's module, it is unloaded after previews unless training steps use it too.
    """

    def __init__(self, loader: Callable[[], nn.Module]) -> None:
        self.loader = loader

    def load(self) -> nn.Module:
        return self.loader()

    @cached_property
    def network(self) -> Any:
        # When it is loaded must not show in what a run draws.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return self.load().eval().requires_grad_(False)

    @property
    def is_loaded(self) -> bool:
        return "network" in vars(self)

    def unload(self) -> None:
        vars(self).pop("network", None)

    def on(self, device: torch.device) -> Any:
        """The network on `device`. Its weights may now be bf16, and its inputs must follow `dtype`."""
        if _halved.get() and device.type == "cuda":
            for parameter in self.network.parameters():
                parameter.data = parameter.data.bfloat16()
        return self.network.to(device)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.network.parameters()).dtype

    @cached_property
    def identity(self) -> str:
        """The same for the same weights, on any device."""
        if self.dtype != torch.float32:
            self.unload()
        return weights_digest(self.network)


@contextmanager
def unloading(networks: Iterable[Frozen]) -> Iterator[None]:
    """Afterwards, those that the block had to load are unloaded."""
    absent = [frozen for frozen in networks if not frozen.is_loaded]
    try:
        yield
    finally:
        for frozen in absent:
            frozen.unload()


@contextmanager
def frozen_in_bf16(halved: bool) -> Iterator[None]:
    """Never fp16, in which SDXL's autoencoder and T5 overflow."""
    token = _halved.set(halved)
    try:
        yield
    finally:
        _halved.reset(token)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()
