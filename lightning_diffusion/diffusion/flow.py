"""Rectified flow (Liu et al., 2022), with data at t = 0 and noise at t = 1."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lightning_diffusion.diffusion.edm import per_example

# Of a state and a time, which is the same for the whole batch.
Velocity = Callable[[Tensor, float], Tensor]


def shifted(u: Tensor, mu: float) -> Tensor:
    """m·u / (1 + (m − 1)·u) with m = exp(μ): more time near the noise, as large pictures need (Esser et al., 2024)."""
    m = math.exp(mu)
    return m * u / (m * u + (1 - u))


def flow_times(steps: int, mu: float = 0.0) -> list[float]:
    """`steps` + 1 times, from 1 to 0."""
    return shifted(torch.linspace(1, 0, steps + 1, dtype=torch.float64), mu).tolist()


def flow_pair(clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The network's input (1 − t)·x + t·ε, and its target ε − x."""
    t = per_example(time, clean)
    return (1 - t) * clean + t * noise, noise - clean


def integrate(velocity: Velocity, x: Tensor, times: Sequence[float], midpoint: bool = False) -> Tensor:
    """Euler's method, or the midpoint rule at twice the evaluations."""
    for now, later in pairwise(times):
        slope = velocity(x, now)
        if midpoint:
            slope = velocity(x + (later - now) / 2 * slope, (now + later) / 2)
        x = x + (later - now) * slope
    return x
