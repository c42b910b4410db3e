"""Rectified flow (Liu et al., 2022), with data at t = 0 and noise at t = 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.config.build import TimeShift
from lightning_diffusion.diffusion.guidance import GuidableNetwork, Guide, Network, guided, per_example
from lightning_diffusion.diffusion.objective import Noised, SigmaObjective, for_each
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.diffusion.samplers import Denoised, NoiseLevel, SamplerOptions

_LEAST_TIME = 1e-4  # The loss weight divides by t.

# Maps a state and a time, which the whole batch shares, to the velocity.
Velocity = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True, kw_only=True)
class FlowSampling(SamplerOptions):
    """The sampling options of a rectified flow.

    Args:
        mu: The time shift of a flow-matching model, which moves its steps towards high noise.
    """

    mu: TimeShift = 0.0


class Flow(SigmaObjective):
    """The flow-matching objective, whose network sees (1 − t)·x₀ + t·ε and predicts the velocity ε − x₀.

    `draw_time` replaces the logit-normal draw of t. The network's timestep is `time_scale`·t. With `data_at_one` it is
    `time_scale`·(1 − t), and the predicted velocity has the opposite sign.
    """

    own_solvers = ("euler", "midpoint", "heun")
    uniform = False  # whether t is drawn uniformly, and then shifted by `mean`

    def __init__(
        self,
        mean: float = 0.0,
        deviation: float = 1.0,
        *,
        draw_time: Callable[[ExampleRandom], Tensor] | None = None,
        time_scale: float = 1.0,
        data_at_one: bool = False,
    ) -> None:
        super().__init__(mean, deviation)
        self.draw_time, self.time_scale, self.sign = draw_time, time_scale, -1 if data_at_one else 1

    def draw_sigma(self, random: ExampleRandom) -> Tensor:
        if not self.uniform:
            return super().draw_sigma(random)
        return (random.uniform("time").logit(_LEAST_TIME) + self.mean).exp()

    def _model_time(self, time: Any) -> Any:
        return self.time_scale * (time if self.sign > 0 else 1 - time)

    def _level(self, time: float) -> NoiseLevel:
        return NoiseLevel(1 - time, time, self._model_time(time))

    def denoise(self, network: Network, x: Tensor, sigma: Tensor) -> Tensor:
        """Returns D = x_t − t·v(x_t, t), where t = σ/(1 + σ) and x_t = (1 − t)·x."""
        sigma = sigma.float()
        time = sigma / (1 + sigma)
        state = x.float() / per_example(1 + sigma, x)
        return state - self.sign * per_example(time, x) * network(state, self._model_time(time)).float()

    def loss_weight(self, sigma: Tensor) -> Tensor:
        return (1 + 1 / sigma) ** 2

    def noised(self, clean: Tensor, noise: Tensor, random: ExampleRandom) -> Noised:
        time = self.draw_time(random) if self.draw_time else self.draw_sigma(random).log().sigmoid()
        t = per_example(time, clean)
        return Noised((1 - t) * clean + t * noise, self._model_time(time), self.sign * (noise - clean))

    def levels(self, options: FlowSampling) -> list[NoiseLevel]:
        return list(map(self._level, self.times(options)))

    def times(self, options: Any) -> list[float]:
        """Returns the times that a sampler visits, from 1 to 0."""
        return flow_times(options.steps, options.mu)

    def denoised(self, network: Network, x: Tensor, level: NoiseLevel) -> Denoised:
        velocity = self.sign * network(x, for_each(level.time, x))
        return Denoised(x - level.noise * velocity, x + level.signal * velocity)

    def sample(self, network: GuidableNetwork, noise: Tensor, options: FlowSampling) -> Tensor:
        if options.solver not in self.own_solvers:
            return super().sample(network, noise, options)
        self.check(options)

        def velocity(x: Tensor, time: float) -> Tensor:
            level = self._level(time)
            return self.sign * guided(network, options, level)(x, for_each(level.time, x))

        return integrate(velocity, noise.float(), self.times(options), str(options.solver))


class CleanFlow(Flow):
    """Flow matching with x-prediction, as in JiT (Li and He, 2025): the network predicts x₀, and the loss is in v.

    Images lie near a low-dimensional manifold and noise does not, so this also works when a patch has more values
    than the network is wide. The velocity is (x_t − x₀)/t, and the loss takes t as at least 0.05.
    """

    least_time = 0.05

    def __init__(self, mean: float = 0.8, deviation: float = 0.8) -> None:
        super().__init__(mean, deviation)

    def denoise(self, network: Network, x: Tensor, sigma: Tensor) -> Tensor:
        sigma = sigma.float()
        return network(x.float() / per_example(1 + sigma, x), sigma / (1 + sigma)).float()

    def loss_weight(self, sigma: Tensor) -> Tensor:
        return (sigma / (1 + sigma)).clamp_min(self.least_time) ** -2

    def noised(self, clean: Tensor, noise: Tensor, random: ExampleRandom) -> Noised:
        example = super().noised(clean, noise, random)
        return example._replace(target=clean, weight=example.time.clamp_min(self.least_time) ** -2)

    def sample(self, network: GuidableNetwork, noise: Tensor, options: FlowSampling) -> Tensor:
        def velocity(x: Tensor, time: Tensor, guide: Guide | None) -> Tensor:
            return (x - network(x, time, guide)) / per_example(time, x)

        return super().sample(velocity, noise, options)


def shifted(u: Tensor, mu: float) -> Tensor:
    """Returns the shifted times m·u / (1 + (m − 1)·u), with m = exp(μ).

    A positive μ spends more time at high noise, as large images need (Esser et al., 2024).
    """
    m = math.exp(mu)
    return m * u / (m * u + (1 - u))


def flow_times(steps: int, mu: float = 0.0) -> list[float]:
    """Returns `steps` + 1 times from 1 to 0, evenly spaced and then shifted by `mu`."""
    return shifted(torch.linspace(1, 0, steps + 1, dtype=torch.float64), mu).tolist()


def integrate(velocity: Velocity, x: Tensor, times: Sequence[float], solver: str = "euler") -> Tensor:
    """Integrates dx/dt = `velocity` through `times`, and returns the final state.

    The second-order solvers take two evaluations a step, except that Heun's takes one to reach t = 0.
    """
    for now, later in pairwise(times):
        slope = velocity(x, now)
        if solver == "midpoint":
            slope = velocity(x + (later - now) / 2 * slope, (now + later) / 2)
        elif solver == "heun" and later > 0:
            slope = (slope + velocity(x + (later - now) * slope, later)) / 2
        x = x + (later - now) * slope
    return x
