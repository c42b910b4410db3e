"""Discrete-time diffusion (Ho, Jain and Abbeel, 2020)."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from lightning_diffusion.diffusion.guidance import Network, per_example
from lightning_diffusion.diffusion.objective import Noised, Objective, for_each
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.diffusion.samplers import (
    Denoised,
    NoiseLevel,
    SamplerFunction,
    SamplerOptions,
    Solver,
    euler,
    sampler_of,
)
from lightning_diffusion.errors import UserError

Prediction = Literal["epsilon", "v_prediction"]
Spacing = Literal["trailing", "leading"]

_LEAST_ALPHA_BAR = 2**-24  # As in diffusers' solvers, which divide the noise scale by the signal scale.


@dataclass(frozen=True, kw_only=True)
class DDPMSampling(SamplerOptions):
    """The sampling options of a DDPM.

    Args:
        solver: The ODE solver: `ddim`, `euler` or `dpmpp_2m`.
        spacing: The timestep spacing. `trailing` starts from the last timestep; `leading` is diffusers' default.
    """

    solver: Solver = "ddim"
    spacing: Spacing = "trailing"


@dataclass(frozen=True, eq=False)
class DDPM(Objective):
    """The DDPM objective, whose network sees a·x₀ + s·ε, with a = √ᾱ, s = √(1 − ᾱ), ᾱ the cumulative product of 1 − β.

    It predicts ε, or v = a·ε − s·x₀. `min_snr_gamma` weights the loss as in Hang et al. (2023). `clip` bounds a
    sampler's x₀ to ±1. `draw` names the timesteps' random stream.
    """

    own_solvers: ClassVar[tuple[str, ...]] = ("ddim",)

    alpha_bars: Tensor
    prediction: Prediction = "epsilon"
    min_snr_gamma: float | None = None
    steps_offset: int = 0
    clip: bool = False
    draw: str = "timestep"

    def noised(self, clean: Tensor, noise: Tensor, random: ExampleRandom) -> Noised:
        count = len(self.alpha_bars)
        timesteps = (random.uniform(self.draw) * count).long().clamp(max=count - 1)
        alpha_bar = self.alpha_bars.to(clean.device, non_blocking=clean.is_cuda)[timesteps]
        a, s = per_example(alpha_bar.sqrt(), clean), per_example((1 - alpha_bar).sqrt(), clean)
        epsilon, weight = self.prediction == "epsilon", None
        if self.min_snr_gamma:
            snr = alpha_bar / (1 - alpha_bar)
            weight = snr.clamp(max=self.min_snr_gamma) / (snr if epsilon else snr + 1)
        return Noised(a * clean + s * noise, timesteps, noise if epsilon else a * noise - s * clean, weight)

    def levels(self, options: DDPMSampling) -> list[NoiseLevel]:
        """Returns the noise levels to visit. `trailing` starts at the last timestep, which zero terminal SNR needs."""
        total, steps = len(self.alpha_bars), options.steps
        if options.spacing == "trailing":
            times = [round(total - index * total / steps) - 1 for index in range(steps)]
        else:
            times = [min(index * (total // steps) + self.steps_offset, total - 1) for index in reversed(range(steps))]
        alpha_bars = self.alpha_bars.clamp(min=0 if options.solver == "ddim" else _LEAST_ALPHA_BAR).tolist()
        levels = [NoiseLevel(alpha_bars[time] ** 0.5, (1 - alpha_bars[time]) ** 0.5, time) for time in times]
        return [*levels, NoiseLevel(1.0, 0.0, 0)]

    def denoised(self, network: Network, x: Tensor, level: NoiseLevel) -> Denoised:
        (a, s, _), output = level, network(x, for_each(level.time, x))
        if self.prediction == "epsilon":
            clean, noise = (x - s * output) / a, output
        else:
            clean, noise = a * x - s * output, a * output + s * x
        return Denoised(torch.clamp(clean, -1, 1) if self.clip else clean, noise)

    def check(self, options: SamplerOptions) -> None:
        super().check(options)
        if options.steps > len(self.alpha_bars):
            raise UserError(f"steps={options.steps} is more than the model's {len(self.alpha_bars)} timesteps.")

    def sampler(self, options: DDPMSampling, first: NoiseLevel) -> tuple[SamplerFunction, float]:
        # Each solver scales its initial noise as diffusers' scheduler does, so that a seed gives the same image there.
        scale = first.noise if (options.solver, options.spacing) == ("euler", "trailing") else 1.0
        return euler if options.solver == "ddim" else sampler_of(options.solver), scale
