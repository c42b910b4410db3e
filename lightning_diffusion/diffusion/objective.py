"""What a network is trained to predict, and how its predictions become samples."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_diffusion.diffusion.guidance import GuidableNetwork, Network, guided
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.diffusion.samplers import (
    SAMPLERS,
    Denoised,
    NoiseLevel,
    SamplerFunction,
    SamplerOptions,
    sampler_of,
)
from lightning_diffusion.errors import UserError, suggestion


class Noised(NamedTuple):
    """A noised training batch: the network's input, timestep and target, and each example's loss weight."""

    input: Tensor
    time: Tensor
    target: Tensor
    weight: Tensor | None = None


class Objective(ABC):
    """A diffusion objective, which defines how examples are noised, the loss, and how to sample."""

    # The solvers that this objective offers besides those of `SAMPLERS`.
    own_solvers: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def noised(self, clean: Tensor, noise: Tensor, random: ExampleRandom) -> Noised:
        """Draws a time for each example, and mixes in the unit `noise`."""

    @abstractmethod
    def levels(self, options: Any) -> list[NoiseLevel]:
        """Returns the noise levels that a sampler visits, down to one without noise."""

    @abstractmethod
    def denoised(self, network: Network, x: Tensor, level: NoiseLevel) -> Denoised: ...

    def loss(
        self,
        network: Network,
        clean: Tensor,
        random: ExampleRandom,
        noise: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Returns each example's weighted mean squared error. `mask` weights each element's squared error."""
        example = self.noised(clean, random.normal("noise", *clean.shape[1:]) if noise is None else noise, random)
        error = (network(example.input, example.time).float() - example.target).square()
        error = (error if mask is None else error * mask).flatten(1).mean(1)
        return error if example.weight is None else error * example.weight

    def check(self, options: SamplerOptions) -> None:
        """Refuses a solver that this objective lacks, and a reversed `guidance_interval`."""
        if isinstance(options.solver, str) and options.solver not in (solvers := {*SAMPLERS, *self.own_solvers}):
            raise UserError(
                f"solver={options.solver} is not valid for this model. {suggestion(options.solver, solvers)}"
            )
        if options.guidance_interval[0] > options.guidance_interval[1]:
            raise UserError("guidance_interval must be [low,high], where 0 is a clean sample and 1 is pure noise.")

    def sample(self, network: GuidableNetwork, noise: Tensor, options: Any) -> Tensor:
        """Returns a batch of samples, starting from unit `noise`."""
        self.check(options)
        levels = self.levels(options)

        def denoiser(x: Tensor, level: NoiseLevel) -> Denoised:
            return self.denoised(guided(network, options, level), x, level)

        sampler, scale = self.sampler(options, levels[0])
        return sampler(denoiser, scale * noise.float(), levels)

    def sampler(self, options: Any, first: NoiseLevel) -> tuple[SamplerFunction, float]:
        """Returns the sampler and the standard deviation of its initial noise."""
        return sampler_of(options.solver), first.noise


class SigmaObjective(Objective):
    """An objective whose network acts as a denoiser of x₀ + σ·ε at any σ. Training draws ln σ ~ N(mean, deviation²)."""

    def __init__(self, mean: float, deviation: float) -> None:
        self.mean, self.deviation = mean, deviation

    def draw_sigma(self, random: ExampleRandom) -> Tensor:
        return (random.normal("sigma") * self.deviation + self.mean).exp()

    @abstractmethod
    def denoise(self, network: Network, x: Tensor, sigma: Tensor) -> Tensor:
        """Returns the denoised estimate D(x, σ), in float32 whatever the network's precision."""

    @abstractmethod
    def loss_weight(self, sigma: Tensor) -> Tensor:
        """Returns the factor that turns the denoiser's squared error into that of the network's raw output."""


def for_each(time: float, x: Tensor) -> Tensor:
    """Returns `time` repeated for each example of `x`."""
    return torch.full((len(x),), time, device=x.device)
