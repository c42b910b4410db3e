"""OsuFusion's two objectives, in terms of the shared ones. For both, the network's time runs from 0 to 1,000."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_diffusion.diffusion import ddpm, flow

Predict = Callable[[Tensor, float], Tensor]

TIMESTEPS = 1000


class Diffusion:
    """Noise prediction on linear betas, sampled by DDIM with the clean signal clipped."""

    steps = 35

    def __init__(self) -> None:
        self.alpha_bars = (1 - torch.linspace(1e-4, 0.02, TIMESTEPS, dtype=torch.float64, device="cpu")).cumprod(0)

    def example(self, clean: Tensor, noise: Tensor, draw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, its target and its time, from a uniform `draw`."""
        self.alpha_bars, time = self.alpha_bars.float().to(clean.device), (draw * TIMESTEPS).long()
        return *ddpm.noised_and_target(clean, noise, self.alpha_bars[time], "epsilon"), time

    def sample(self, predict: Predict, noise: Tensor, steps: int) -> Tensor:
        timesteps = ddpm.ddim_timesteps(TIMESTEPS, steps, "leading")
        return ddpm.sample_ddim(predict, noise, self.alpha_bars.float().tolist(), timesteps, "epsilon", clip=True)


class Flow:
    """The network sees u, the share of data in its input, and predicts x − ε: the velocity per unit of u."""

    steps = 16

    def example(self, clean: Tensor, noise: Tensor, draw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        noisiness = 1 / ((math.pi / 2 * draw).tan().abs() + 1)
        noisy, towards_noise = flow.flow_pair(clean, noise, noisiness)
        return noisy, -towards_noise, TIMESTEPS * (1 - noisiness)

    def sample(
        self, predict: Predict, noise: Tensor, steps: int, mu: float = 0.0, solver: flow.Solver = "midpoint"
    ) -> Tensor:
        """Integrates over `steps` points, which `mu` moves towards the noise."""
        times = flow.flow_times(max(1, steps - 1), mu)
        return flow.integrate(lambda x, t: -predict(x, TIMESTEPS * (1 - t)), noise, times, solver)
