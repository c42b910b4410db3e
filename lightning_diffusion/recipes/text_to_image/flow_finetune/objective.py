"""The rectified flow of a pretrained transformer, whose time shift follows the size of each batch's images."""

from typing import Any

from torch import Tensor

from lightning_diffusion.diffusion.flow import Flow, flow_times
from lightning_diffusion.diffusion.guidance import GuidableNetwork
from lightning_diffusion.diffusion.objective import Noised
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.models.families.flow_transformer import FlowTransformer


class ShiftedFlow(Flow):
    """Draws logit-normal times around `mu`, or without one, around the family's shift for the count of tokens."""

    def __init__(self, family: FlowTransformer, mu: float | None) -> None:
        super().__init__()
        self.family, self.mu = family, mu

    def noised(self, clean: Tensor, noise: Tensor, random: ExampleRandom) -> Noised:
        mu = self.family.training_shift(clean.shape[2] * clean.shape[3]) if self.mu is None else self.mu
        return Flow(mu).noised(clean, noise, random)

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
