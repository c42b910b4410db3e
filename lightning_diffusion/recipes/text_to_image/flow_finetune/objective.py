"""The rectified flow of a pretrained transformer, whose time shift follows the size of each batch's images."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from torch import Tensor

from lightning_diffusion.diffusion.flow import Flow, flow_times, shifted
from lightning_diffusion.diffusion.guidance import GuidableNetwork
from lightning_diffusion.diffusion.objective import Noised
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.families.flow_transformer import FlowTransformer

TimeDistribution = Literal["logit_normal", "uniform"]


class ShiftedFlow(Flow):
    """Draws times that are shifted by `mu`, or without one, by the family's shift for the count of tokens."""

    def __init__(
        self,
        family: FlowTransformer,
        mu: float | None,
        distribution: TimeDistribution = "logit_normal",
        deviation: float = 1.0,
        interval: Sequence[float] = (0.0, 1.0),
    ) -> None:
        super().__init__(deviation=deviation)
        self.family, self.mu, self.distribution, self.interval = family, mu, distribution, interval
        if interval[0] >= interval[1]:
            raise UserError("model.time_range must be [low,high], where 0 is a clean sample and 1 is pure noise.")
        if distribution == "uniform" and deviation != 1:
            raise UserError("model.time_deviation is for model.time_distribution=logit_normal.")

    def noised(self, clean: Tensor, noise: Tensor, random: ExampleRandom) -> Noised:
        mu = self.family.training_shift(clean.shape[2] * clean.shape[3]) if self.mu is None else self.mu
        return Flow(draw_time=partial(self.training_times, mu)).noised(clean, noise, random)

    def training_times(self, mu: float, random: ExampleRandom) -> Tensor:
        if self.distribution == "uniform":
            time = shifted(random.uniform("time"), mu)
        else:
            time = Flow(mu, self.deviation).draw_sigma(random).log().sigmoid()
        low, high = self.interval
        return low + (high - low) * time

    def sample(self, network: GuidableNetwork, noise: Tensor, options: Any) -> Tensor:
        if options.mu is None:
            times = self.family.sampling_times(noise.shape[2] * noise.shape[3], options.steps)
        else:
            times = flow_times(options.steps, options.mu)
        return _FixedTimes(times).sample(network, noise, options)


class _FixedTimes(Flow):
    def __init__(self, times: list[float]) -> None:
        super().__init__()
        self._times = times

    def times(self, options: Any) -> list[float]:
        return self._times
