"""Classifier-free guidance (Ho and Salimans, 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_diffusion.diffusion.edm import Network


def guided(
    network: Callable[[Tensor, Tensor, Tensor], Tensor], condition: Tensor, null: Tensor, weight: float
) -> Network:
    """F_null + weight·(F_condition − F_null), as one doubled batch. Weight 1 needs no null half."""
    if weight == 1:
        return lambda x, time: network(x, time, condition)
    both = torch.cat([condition, null])

    def predict(x: Tensor, time: Tensor) -> Tensor:
        wanted, free = network(torch.cat([x, x]), torch.cat([time, time]), both).float().chunk(2)
        return free + weight * (wanted - free)

    return predict
