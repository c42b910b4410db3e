"""EDM's sampler in its general form, whose defaults are the deterministic Heun sampler."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from lightning_diffusion.diffusion.noise_levels import Discretization, ScheduleName, noise_levels, noise_schedule
from lightning_diffusion.diffusion.samplers import SamplerOptions, Solver


@dataclass(frozen=True, kw_only=True)
class EDMSampling(SamplerOptions):
    """The options of EDM's sampler.

    Args:
        steps: The number of sampling steps. Heun's solver takes 2 × `steps` − 1 forward passes.
        solver: The ODE solver: `heun`, `euler` or `dpmpp_2m`; flow-matching models also take `midpoint`.
        discretization: The spacing of noise levels: `edm`, `ve`, `vp` or `iddpm`.
        schedule: The noise schedule σ(t): `linear`, `ve` or `vp`.
        scaling: The signal scaling s(t): `none` or `vp`.
        churn: How much fresh noise the stochastic sampler adds (EDM's S_churn); 0 is deterministic.
        churn_min: The lowest σ at which churn applies (S_min).
        churn_max: The highest σ at which churn applies (S_max); by default there is no limit.
        churn_noise: The factor on the standard deviation of churn's noise (S_noise).
    """

    steps: Annotated[int, Field(gt=0, le=10_000)] = 40
    solver: Solver = "heun"
    discretization: Discretization = "edm"
    schedule: ScheduleName = "linear"
    scaling: Literal["none", "vp"] = "none"
    churn: NonNegativeFloat = 0.0
    churn_min: NonNegativeFloat = 0.0
    churn_max: NonNegativeFloat | None = None
    churn_noise: NonNegativeFloat = 1.0


def sample_edm(
    denoiser: Callable[[Tensor, float], Tensor], noise: Tensor, fresh_noise: Callable[[], Tensor], options: EDMSampling
) -> Tensor:
    """Integrates dx/dt = (σ′/σ + s′/s)·x − (σ′·s/σ)·D(x/s, σ) down to σ = 0, in float64.

    `noise` has unit variance. With churn, `fresh_noise` is called once for every step, whether or not the step uses it.
    """
    schedule = noise_schedule(options.schedule, options.discretization)

    def scale(sigma: float) -> float:
        return 1 / math.sqrt(1 + sigma**2) if options.scaling == "vp" else 1.0

    def slope(x: Tensor, t: float) -> Tensor:
        sigma, rate = schedule.sigma(t), schedule.derivative(t)
        s = scale(sigma)
        shrink = -sigma * rate * s**2 if options.scaling == "vp" else 0.0  # s′/s
        return (rate / sigma + shrink) * x - rate * s / sigma * denoiser(x / s, sigma).double()

    levels = noise_levels(options.discretization, options.steps)
    churn_max = math.inf if options.churn_max is None else options.churn_max
    x = noise.double() * (levels[0] * scale(levels[0]))
    for sigma, next_sigma in pairwise([*levels, 0.0]):
        if options.churn:
            extra = fresh_noise()
            if options.churn_min <= sigma <= churn_max:
                raised = sigma * (1 + min(options.churn / options.steps, math.sqrt(2) - 1))
                deviation = math.sqrt(raised**2 - sigma**2) * options.churn_noise
                x, sigma = (x / scale(sigma) + deviation * extra) * scale(raised), raised
        t, next_t = schedule.time(sigma), schedule.time(next_sigma)
        direction = slope(x, t)
        if options.solver == "heun" and next_sigma > 0:
            direction = (direction + slope(x + (next_t - t) * direction, next_t)) / 2
        x = x + (next_t - t) * direction
    return x
