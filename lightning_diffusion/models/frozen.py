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
        # Loading must not advance the RNG, or its timing would change the run's random numbers.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return self.load().eval().requires_grad_(False)

    @property
    def is_loaded(self) -> bool:
        return "network" in vars(self)

    def unload(self) -> None:
        vars(self).pop("network", None)

    def on(self, device: torch.device) -> Any:
        """Returns the network on `device`. Its weights may now be bf16, so cast its inputs to `dtype`."""
        if _halved.get() and device.type == "cuda":
            for parameter in self.network.parameters():
                parameter.data = parameter.data.bfloat16()
        return self.network.to(device)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.network.parameters()).dtype

    @cached_property
    def identity(self) -> str:
        """A hash of the weights, which is the same on any device."""
        if self.dtype != torch.float32:
            self.unload()
        return weights_digest(self.network)


@contextmanager
def unloading(networks: Iterable[Frozen]) -> Iterator[None]:
    """Unloads, on exit, those of `networks` that were first loaded within the block."""
    absent = [frozen for frozen in networks if not frozen.is_loaded]
    try:
        yield
    finally:
        for frozen in absent:
            frozen.unload()


@contextmanager
def frozen_in_bf16(halved: bool) -> Iterator[None]:
    """Runs frozen networks in bf16 on GPUs within the block, if `halved`. In fp16, SDXL's VAE and T5 would overflow."""
    token = _halved.set(halved)
    try:
        yield
    finally:
        _halved.reset(token)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()
