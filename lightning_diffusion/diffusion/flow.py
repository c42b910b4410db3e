"""Rectified flow (Liu et al., 2022), with data at t = 0 and noise at t = 1."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from lightning_diffusion.diffusion.edm import Network, per_example

# Of a state and a time, which is the same for the whole batch.
Velocity = Callable[[Tensor, float], Tensor]
Solver = Literal["euler", "midpoint", "heun"]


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


def denoise(network: Network, x: Tensor, sigma: Tensor) -> Tensor:
    """A velocity network as a denoiser of clean + σ·ε: D = x_t − t·v(x_t, t), where t = σ/(1 + σ), x_t = (1 − t)·x.

    Since logit t = ln σ, a log-normal σ is a logit-normal time.
    """
    sigma = sigma.float()
    time = sigma / (1 + sigma)
    state = x.float() / per_example(1 + sigma, x)
    return state - per_example(time, x) * network(state, time).float()


def loss_weight(sigma: Tensor) -> Tensor:
    """1/t², which turns that denoiser's squared error into the velocity's."""
    return (1 + 1 / sigma) ** 2


def integrate(velocity: Velocity, x: Tensor, times: Sequence[float], solver: Solver = "euler") -> Tensor:
    """The second-order solvers take two evaluations a step, except that Heun's takes one to reach t = 0."""
    for now, later in pairwise(times):
        slope = velocity(x, now)
        if solver == "midpoint":
            slope = velocity(x + (later - now) / 2 * slope, (now + later) / 2)
        elif solver == "heun" and later > 0:
            slope = (slope + velocity(x + (later - now) * slope, later)) / 2
        x = x + (later - now) * slope
    return x
