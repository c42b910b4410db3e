"""Samplers that work with every objective. The built-in ones are functions, listed in `SAMPLERS`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, NamedTuple

from pydantic import Field
from torch import Tensor

from lightning_diffusion.config.build import Fraction


class NoiseLevel(NamedTuple):
    """A noise level, at which x = signal·x₀ + noise·ε and the network's timestep is `time`."""

    signal: float
    noise: float
    time: float

    @property
    def log_ratio(self) -> float:
        """Half the log signal-to-noise ratio, λ = ln(signal/noise)."""
        return math.log(self.signal / self.noise) if self.signal else -math.inf


class Denoised(NamedTuple):
    """The estimates of x₀ and of ε."""

    clean: Tensor
    noise: Tensor


Denoiser = Callable[[Tensor, NoiseLevel], Denoised]
# Integrates x from the first noise level to the last, which has no noise.
SamplerFunction = Callable[[Denoiser, Tensor, Sequence[NoiseLevel]], Tensor]


class Sampler(ABC):
    """The base class of a user's own solver, which `solver={_target_: …}` names."""

    @abstractmethod
    def __call__(self, denoiser: Denoiser, x: Tensor, levels: Sequence[NoiseLevel]) -> Tensor:
        """Takes `x` from the first of `levels` to the last. `denoiser(x, level)` returns the guided x₀ and ε."""

    def __repr__(self) -> str:
        settings = (f"{name}={value}" for name, value in vars(self).items() if isinstance(value, int | float))
        return f"{type(self).__name__}({', '.join(settings)})"


Solver = str | Sampler


@dataclass(frozen=True, kw_only=True)
class SamplerOptions:
    """The sampling options that every recipe has; see docs/sampling.md.

    Args:
        steps: The number of sampling steps.
        solver: The ODE solver: `euler`, `dpmpp_2m`, one of the objective's own, or a `Sampler` as `{_target_: …}`.
        guidance: The scale of classifier-free guidance; 1 turns it off.
        guidance_rescale: From 0 to 1, how far guided predictions are scaled to the conditional standard deviation.
        guidance_interval: The noise levels `[low,high]` at which guidance applies, from 0 (clean) to 1 (pure noise).
    """

    steps: Annotated[int, Field(gt=0, le=10_000)] = 50
    solver: Solver = "euler"
    guidance: float = 1.0
    guidance_rescale: Fraction = 0.0
    guidance_interval: tuple[Fraction, Fraction] = (0.0, 1.0)

    @property
    def is_guided(self) -> bool:
        return self.guidance != 1


def euler(denoiser: Denoiser, x: Tensor, levels: Sequence[NoiseLevel]) -> Tensor:
    """Runs Euler's method on the probability-flow ODE, which for a DDPM is DDIM (Song, Meng and Ermon, 2021)."""
    for level, following in pairwise(levels):
        clean, noise = denoiser(x, level)
        x = following.signal * clean + following.noise * noise
    return x


def dpmpp_2m(denoiser: Denoiser, x: Tensor, levels: Sequence[NoiseLevel]) -> Tensor:
    """Samples with DPM-Solver++(2M) (Lu et al., 2022), which extrapolates x₀ in λ from the last two estimates."""
    earlier: tuple[Tensor, float] | None = None
    for level, following in pairwise(levels):
        clean = estimate = denoiser(x, level).clean
        if earlier and following.noise and level.log_ratio > earlier[1]:
            share = (following.log_ratio - level.log_ratio) / (2 * (level.log_ratio - earlier[1]))
            clean = estimate + share * (estimate - earlier[0])
        kept = following.noise / level.noise
        x = kept * x + (following.signal - kept * level.signal) * clean
        earlier = estimate, level.log_ratio
    return x


SAMPLERS: dict[str, SamplerFunction] = {"euler": euler, "dpmpp_2m": dpmpp_2m}


def sampler_of(solver: Solver) -> SamplerFunction:
    return SAMPLERS[solver] if isinstance(solver, str) else solver
