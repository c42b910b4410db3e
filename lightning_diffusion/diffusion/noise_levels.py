"""The noise levels that a sampler visits, and the schedules σ(t) that join them (EDM, table 1)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

Discretization = Literal["edm", "ve", "vp", "iddpm"]
ScheduleName = Literal["linear", "ve", "vp"]

_VP_START = 1e-3


@dataclass(frozen=True)
class NoiseSchedule:
    """A noise schedule σ(t), with its derivative and its inverse, `time`."""

    sigma: Callable[[float], float]
    derivative: Callable[[float], float]
    time: Callable[[float], float]


def _vp_schedule(beta_d: float, beta_min: float) -> NoiseSchedule:
    """Returns the variance-preserving schedule σ(t) = √(exp(β_d·t²/2 + β_min·t) − 1)."""

    def sigma(t: float) -> float:
        return math.sqrt(math.expm1(beta_d * t**2 / 2 + beta_min * t))

    return NoiseSchedule(
        sigma,
        lambda t: (beta_min + beta_d * t) * (sigma(t) + 1 / sigma(t)) / 2,
        lambda level: (math.sqrt(beta_min**2 + 2 * beta_d * math.log1p(level**2)) - beta_min) / beta_d,
    )


# 19.1, not the VP paper's 19.9: the published results that we reproduce come from this value.
_VP = _vp_schedule(19.1, 0.1)
_RANGES = {"edm": (0.002, 80.0), "ve": (0.02, 100.0), "vp": (_VP.sigma(_VP_START), _VP.sigma(1)), "iddpm": (0.002, 81)}


def noise_schedule(name: ScheduleName, discretization: Discretization) -> NoiseSchedule:
    """Returns the named schedule σ(t). `vp` is fitted to span the discretization's range between t = 0.001 and 1."""
    if name == "linear":
        return NoiseSchedule(lambda t: t, lambda t: 1.0, lambda level: level)
    if name == "ve":
        return NoiseSchedule(math.sqrt, lambda t: 0.5 / math.sqrt(t), lambda level: level**2)
    low, high = (math.log1p(level**2) for level in _RANGES[discretization])
    beta_d = 2 * (low / _VP_START - high) / (_VP_START - 1)
    return _vp_schedule(beta_d, high - beta_d / 2)


def noise_levels(discretization: Discretization, steps: int) -> list[float]:
    """Returns `steps` values of σ, from high to low. `steps` must be at least 2."""
    low, high = _RANGES[discretization]
    fractions = [index / (steps - 1) for index in range(steps)]
    if discretization == "edm":
        return [(high ** (1 / 7) + q * (low ** (1 / 7) - high ** (1 / 7))) ** 7 for q in fractions]
    if discretization == "ve":
        return [high * (low / high) ** q for q in fractions]
    if discretization == "vp":
        return [_VP.sigma(1 + q * (_VP_START - 1)) for q in fractions]
    levels = [level for level in _iddpm_levels() if low <= level <= high]
    return [levels[round((len(levels) - 1) * q)] for q in fractions]


def _iddpm_levels(count: int = 1000) -> list[float]:
    # In float32, as EDM's code has it: float64 moves the levels by parts in ten thousand.
    alpha_bar = (math.pi / 2 * torch.arange(count + 1, dtype=torch.float32) / count / 1.008).sin() ** 2
    levels = [0.0]
    for ratio in (alpha_bar[:-1] / alpha_bar[1:]).clamp(min=0.001).flip(0).tolist():
        levels.append(math.sqrt((levels[-1] ** 2 + 1) / ratio - 1))
    return levels[::-1]
