"""The preconditioning and loss weighting of EDM (Karras, Aittala, Aila and Laine, 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_diffusion.diffusion.edm_sampler import EDMSampling, sample_edm
from lightning_diffusion.diffusion.guidance import GuidableNetwork, Network, guided, per_example
from lightning_diffusion.diffusion.noise_levels import noise_levels
from lightning_diffusion.diffusion.objective import Noised, SigmaObjective, for_each
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.diffusion.samplers import Denoised, NoiseLevel, SamplerOptions
from lightning_diffusion.errors import UserError

SIGMA_DATA = 0.5

_GENERAL_FORM = ("heun", "euler")  # The solvers of `sample_edm`.


class EDM(SigmaObjective):
    """The EDM objective, with the denoiser D = (σ_d²/v)·x + (σ·σ_d/√v)·F(x/√v, ln(σ)/4), where v = σ² + σ_d²."""

    own_solvers = _GENERAL_FORM

    def __init__(self, mean: float = -1.2, deviation: float = 1.2) -> None:
        super().__init__(mean, deviation)

    def denoise(self, network: Network, x: Tensor, sigma: Tensor) -> Tensor:
        x, sigma = x.float(), sigma.float()
        skip, out, root = _preconditioning(per_example(sigma, x))
        return skip * x + out * network(x / root, sigma.log() / 4).float()

    def loss_weight(self, sigma: Tensor) -> Tensor:
        return (sigma**2 + SIGMA_DATA**2) / (sigma * SIGMA_DATA) ** 2

    def noised(self, clean: Tensor, noise: Tensor, random: ExampleRandom) -> Noised:
        sigma = self.draw_sigma(random)
        x, (skip, out, root) = clean + per_example(sigma, clean) * noise, _preconditioning(per_example(sigma, clean))
        return Noised(x / root, sigma.log() / 4, (clean - skip * x) / out)

    def levels(self, options: EDMSampling) -> list[NoiseLevel]:
        return [NoiseLevel(1.0, sigma, sigma) for sigma in [*noise_levels(options.discretization, options.steps), 0.0]]

    def denoised(self, network: Network, x: Tensor, level: NoiseLevel) -> Denoised:
        clean = self.denoise(network, x, for_each(level.noise, x))
        return Denoised(clean, (x - clean) / level.noise)

    def check(self, options: SamplerOptions) -> None:
        super().check(options)
        if options.steps < 2:
            raise UserError("steps=1 is not valid: EDM's noise levels need at least 2.")
        if options.solver in _GENERAL_FORM:
            return
        for name in ("churn", "schedule", "scaling"):
            if getattr(options, name) != getattr(EDMSampling, name):
                raise UserError(f"{name} applies only with solver=heun or euler.")

    def sample(
        self,
        network: GuidableNetwork,
        noise: Tensor,
        options: EDMSampling,
        fresh_noise: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Returns samples from unit `noise`. Churn draws from `fresh_noise`, or else from torch's global generator."""
        if options.solver not in _GENERAL_FORM:
            return super().sample(network, noise, options)
        self.check(options)
        device, fresh = noise.device, fresh_noise or (lambda: torch.randn_like(noise))
        home = torch.device("cpu") if device.type == "mps" else device  # Apple GPUs have no float64.

        def denoiser(x: Tensor, sigma: float) -> Tensor:
            at_level = guided(network, options, NoiseLevel(1.0, sigma, sigma))
            return self.denoise(at_level, x.float().to(device), for_each(sigma, noise)).to(home)

        return sample_edm(denoiser, noise.to(home), lambda: fresh().to(home), options)


def _preconditioning(sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the paper's c_skip, c_out and 1/c_in."""
    variance = sigma**2 + SIGMA_DATA**2
    root = variance.sqrt()
    return SIGMA_DATA**2 / variance, sigma * SIGMA_DATA / root, root
