"""The denoiser and loss weighting of EDM (Karras, Aittala, Aila and Laine, 2022)."""

from collections.abc import Callable

from torch import Tensor

SIGMA_DATA = 0.5

# F(scaled input, noise level as the network sees it)
Network = Callable[[Tensor, Tensor], Tensor]


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """One value per example, shaped to broadcast over `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def training_sigma(normal: Tensor, mean: float = -1.2, deviation: float = 1.2) -> Tensor:
    """σ with ln σ ~ N(mean, deviation²), from unit normal draws."""
    return (normal * deviation + mean).exp()


def loss_weight(sigma: Tensor) -> Tensor:
    """(σ² + σ_d²) / (σ·σ_d)²"""
    return (sigma**2 + SIGMA_DATA**2) / (sigma * SIGMA_DATA) ** 2


def denoise(network: Network, x: Tensor, sigma: Tensor) -> Tensor:
    """D = (σ_d²/v)·x + (σ·σ_d/√v)·F(x/√v, ln(σ)/4), with v = σ² + σ_d², in float32 whatever F uses."""
    x, sigma = x.float(), sigma.float()
    level = per_example(sigma, x)
    variance = level**2 + SIGMA_DATA**2
    root = variance.sqrt()
    output = network(x / root, sigma.log() / 4).float()
    return SIGMA_DATA**2 / variance * x + level * SIGMA_DATA / root * output
