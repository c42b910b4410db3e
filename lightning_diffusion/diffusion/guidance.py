"""Classifier-free guidance (Ho and Salimans, 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_diffusion.diffusion.edm import Network, per_example


def combine(wanted: Tensor, free: Tensor, weight: float, rescale: float = 0.0) -> Tensor:
    """g = free + weight·(wanted − free). `rescale` restores each example's deviation (Lin et al., 2024)."""
    mixed = free + weight * (wanted - free)
    if not rescale:
        return mixed
    ratio = wanted.flatten(1).std(1) / mixed.flatten(1).std(1).clamp(min=1e-12)
    return mixed * (rescale * per_example(ratio, mixed) + 1 - rescale)


def guided(
    network: Callable[[Tensor, Tensor, Tensor], Tensor], condition: Tensor, null: Tensor, weight: float
) -> Network:
    """F_null + weight·(F_condition − F_null), as one doubled batch. Weight 1 needs no null half."""
    if weight == 1:
        return lambda x, time: network(x, time, condition)
    both = torch.cat([condition, null])

    def predict(x: Tensor, time: Tensor) -> Tensor:
        wanted, free = network(torch.cat([x, x]), torch.cat([time, time]), both).float().chunk(2)
        return combine(wanted, free, weight)

    return predict
