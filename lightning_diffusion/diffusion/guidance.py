"""Classifier-free guidance (Ho and Salimans, 2022), within an interval of noise (Kynkäänniemi et al., 2024)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from lightning_diffusion.diffusion.samplers import NoiseLevel, SamplerOptions

# Maps an input and each example's timestep to the prediction.
Network = Callable[[Tensor, Tensor], Tensor]
# Mixes the conditional output with the unconditional one.
Guide = Callable[[Tensor, Tensor], Tensor]
# A network with its conditioning bound. Without a guide, it may skip the unconditional pass.
GuidableNetwork = Callable[[Tensor, Tensor, Guide | None], Tensor]


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Reshapes one value per example so that it broadcasts over `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def combine(cond: Tensor, uncond: Tensor, weight: float, rescale: float = 0.0) -> Tensor:
    """Returns uncond + weight·(cond − uncond).

    `rescale`, from 0 to 1, scales each example back towards the standard deviation of `cond` (Lin et al., 2024).
    """
    mixed = uncond + weight * (cond - uncond)
    if not rescale:
        return mixed
    ratio = cond.flatten(1).std(1) / mixed.flatten(1).std(1).clamp(min=1e-12)
    return mixed * (rescale * per_example(ratio, mixed) + 1 - rescale)


def guided(network: GuidableNetwork, options: SamplerOptions, level: NoiseLevel) -> Network:
    """Returns the network for one noise level, with guidance if that level is within `guidance_interval`.

    The interval bounds noise/(signal + noise), which for a rectified flow is its time.
    """
    low, high = options.guidance_interval
    applies = options.is_guided and low <= level.noise / (level.signal + level.noise) <= high
    guide = partial(combine, weight=options.guidance, rescale=options.guidance_rescale) if applies else None
    return lambda x, time: network(x, time, guide).float()
