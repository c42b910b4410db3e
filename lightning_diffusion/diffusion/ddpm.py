"""Discrete-time diffusion (Ho, Jain and Abbeel, 2020) and its DDIM sampler (Song, Meng and Ermon, 2021).

With ᾱ the cumulative product of 1 − β, a = √ᾱ and s = √(1 − ᾱ), the noised input is a·x₀ + s·ε.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_diffusion.diffusion.edm import per_example

Prediction = Literal["epsilon", "v_prediction"]
Spacing = Literal["trailing", "leading"]


def noised_and_target(clean: Tensor, noise: Tensor, alpha_bar: Tensor, prediction: Prediction) -> tuple[Tensor, Tensor]:
    """The network's input, and its target: ε, or v = a·ε − s·x₀."""
    a, s = per_example(alpha_bar.sqrt(), clean), per_example((1 - alpha_bar).sqrt(), clean)
    return a * clean + s * noise, noise if prediction == "epsilon" else a * noise - s * clean


def min_snr_weight(alpha_bar: Tensor, gamma: float, prediction: Prediction) -> Tensor:
    """min(SNR, γ)/SNR for ε, and min(SNR, γ)/(SNR + 1) for v (Hang et al., 2023)."""
    snr = alpha_bar / (1 - alpha_bar)
    return snr.clamp(max=gamma) / (snr if prediction == "epsilon" else snr + 1)


def ddim_timesteps(total: int, steps: int, spacing: Spacing, offset: int = 0) -> list[int]:
    """From noisiest to cleanest. `trailing` starts at the last timestep, which zero terminal SNR relies on."""
    if spacing == "trailing":
        return [round(total - index * total / steps) - 1 for index in range(steps)]
    return [min(index * (total // steps) + offset, total - 1) for index in reversed(range(steps))]


def sample_ddim(
    predict: Callable[[Tensor, int], Tensor],
    noise: Tensor,
    alpha_bars: Sequence[float],
    timesteps: Sequence[int],
    prediction: Prediction,
    clip: bool = False,
) -> Tensor:
    """Each step lands on the next listed timestep, and the last on x₀. `clip` bounds x₀ to ±1, for pixels only."""
    levels = [*(alpha_bars[timestep] for timestep in timesteps), 1.0]
    x = noise.float()
    for timestep, level, next_level in zip(timesteps, levels, levels[1:], strict=False):
        a, s = level**0.5, (1 - level) ** 0.5
        output = predict(x, timestep).float()
        clean, epsilon = (
            ((x - s * output) / a, output) if prediction == "epsilon" else (a * x - s * output, a * output + s * x)
        )
        x = next_level**0.5 * (torch.clamp(clean, -1, 1) if clip else clean) + (1 - next_level) ** 0.5 * epsilon
    return x
