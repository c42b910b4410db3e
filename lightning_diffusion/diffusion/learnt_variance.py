"""A DDPM whose network also predicts the variance of each reverse step (Nichol and Dhariwal, 2021), as DiT's does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.diffusion.ddpm import DDPM
from lightning_diffusion.diffusion.guidance import GuidableNetwork, Network, guided, per_example
from lightning_diffusion.diffusion.objective import for_each
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.diffusion.samplers import Denoised, NoiseLevel


def linear_alpha_bars() -> Tensor:
    """Returns ᾱ of the DDPM paper's 1,000 steps, whose β rises linearly from 0.0001 to 0.02."""
    return (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64, device="cpu")).cumprod(0)


@dataclass(frozen=True, eq=False)
class LearntVarianceDDPM(DDPM):
    """The network gives ε, and in as many channels more a value from −1 to 1 that chooses the log-variance.

    That lies between the posterior's and ln β. The loss adds the variational bound, which trains only the variance.
    """

    own_solvers = ("ddim", "ancestral")

    def loss(
        self,
        network: Network,
        clean: Tensor,
        random: ExampleRandom,
        noise: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        example = self.noised(clean, random.normal("noise", *clean.shape[1:]) if noise is None else noise, random)
        epsilon, choice = network(example.input, example.time).float().chunk(2, 1)
        error = (epsilon - example.target).square()

        steps = _reverse_steps(linear_alpha_bars()).float().to(clean.device, non_blocking=clean.is_cuda)
        pull, low, high = (per_example(column, clean) for column in steps[example.time].T)
        log_variance = low.lerp(high, (choice + 1) / 2)
        miss = pull * (epsilon.detach() - example.target)  # the true mean less the model's
        divergence = (log_variance - low - 1 + (low.exp() + miss.square()) / log_variance.exp()) / 2
        last = -_log_likelihood_of_bins(clean, miss, log_variance)
        bound = torch.where(per_example(example.time == 0, clean), last, divergence) / math.log(2)
        return ((error + bound) if mask is None else (error + bound) * mask).flatten(1).mean(1)

    def denoised(self, network: Network, x: Tensor, level: NoiseLevel) -> Denoised:
        return super().denoised(lambda x, time: network(x, time)[:, : x.shape[1]], x, level)

    def sample(
        self, network: GuidableNetwork, noise: Tensor, options: Any, fresh_noise: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """Returns samples. `ancestral` draws from `fresh_noise`, or else from torch's global generator."""
        if options.solver != "ancestral":
            return super().sample(network, noise, options)
        self.check(options)
        times = [round(index * 999 / max(1, options.steps - 1)) for index in range(options.steps - 1)] + [999]
        alpha_bars, x = linear_alpha_bars()[times], noise.float()
        steps = zip(times, pairwise([1.0, *alpha_bars.tolist()]), _reverse_steps(alpha_bars).tolist(), strict=True)
        for time, (earlier, now), (pull, low, high) in reversed(list(steps)):
            level = NoiseLevel(math.sqrt(now), math.sqrt(1 - now), time)
            epsilon, choice = guided(network, options, level)(x, for_each(time, x)).chunk(2, 1)
            x = x * math.sqrt(earlier / now) - pull * epsilon
            if earlier < 1:
                deviation = ((low + (high - low) * (choice + 1) / 2) / 2).exp()
                x = x + deviation * (fresh_noise().float().to(x.device) if fresh_noise else torch.randn_like(x))
        return x


def _reverse_steps(alpha_bars: Tensor) -> Tensor:
    """Returns a row for each step: the factor of ε in its mean, and the two ends of its log-variance."""
    earlier = torch.cat([alpha_bars.new_ones(1), alpha_bars[:-1]])
    betas = 1 - alpha_bars / earlier
    posterior = betas * (1 - earlier) / (1 - alpha_bars)
    posterior[0] = posterior[:2].max()  # It is 0 there, which has no logarithm.
    return torch.stack([betas / ((1 - betas) * (1 - alpha_bars)).sqrt(), posterior.log(), betas.log()], 1)


def _log_likelihood_of_bins(clean: Tensor, miss: Tensor, log_variance: Tensor) -> Tensor:
    """Returns the log-probability of each value's bin of width 2/255, where the outermost bins have no end."""
    upper, lower = (torch.special.ndtr((miss + edge) * (-log_variance / 2).exp()) for edge in (1 / 255, -1 / 255))
    return (upper.masked_fill(clean > 0.999, 1) - lower.masked_fill(clean < -0.999, 0)).clamp_min(1e-12).log()
