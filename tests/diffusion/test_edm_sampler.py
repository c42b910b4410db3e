"""Data drawn from N(0, 0.25) has a closed-form denoiser and a closed-form solution."""

from itertools import product

import pytest
import torch

from lightning_diffusion.diffusion.edm_sampler import EDMSampling, sample_edm
from lightning_diffusion.diffusion.noise_levels import noise_levels


def ideal(x, sigma):
    return x * 0.25 / (0.25 + sigma**2)


def error(**options):
    start = noise_levels(options.get("discretization", "edm"), 2)[0]
    result = sample_edm(ideal, torch.ones(1), None, EDMSampling(**options))
    return abs(result.item() - start * 0.5 / (0.25 + start**2) ** 0.5)


@pytest.mark.parametrize(
    ("discretization", "schedule", "scaling"),
    list(product(["edm", "ve", "vp", "iddpm"], ["linear", "ve", "vp"], ["none", "vp"])),
)
def test_every_combination_reaches_the_exact_solution(discretization, schedule, scaling):
    assert error(steps=500, discretization=discretization, schedule=schedule, scaling=scaling) < 0.01


@pytest.mark.parametrize(("solver", "gain"), [("euler", 2), ("heun", 4)])
def test_order_of_convergence(solver, gain):
    assert error(steps=100, solver=solver) / error(steps=200, solver=solver) == pytest.approx(gain, rel=0.1)


def test_churn_keeps_the_distribution_and_respects_its_range():
    torch.manual_seed(0)
    noise = torch.randn(50_000)

    def run(**options):
        return sample_edm(ideal, noise, lambda: torch.randn(50_000).double(), EDMSampling(steps=100, **options))

    assert run(churn=20).std() == pytest.approx(0.5, abs=0.01)
    assert torch.stack([run(churn=20), noise]).corrcoef()[0, 1] < 0.2
    assert torch.equal(run(churn=20, churn_min=100), run())
    assert torch.equal(run(churn=20, churn_max=0.001), run())
