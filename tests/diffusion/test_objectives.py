import math

import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, EDMDPMSolverMultistepScheduler

from lightning_diffusion import ExampleRandom
from lightning_diffusion.diffusion.edm import EDM
from lightning_diffusion.diffusion.edm_sampler import EDMSampling
from lightning_diffusion.diffusion.flow import CleanFlow, Flow, FlowSampling, flow_times

NOISE = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def network(x, time, guide=None):
    return torch.tanh(x + time.view(-1, 1, 1, 1))


@pytest.mark.parametrize("objective", [EDM(), Flow(), CleanFlow(), Flow(time_scale=10, data_at_one=True)])
def test_the_loss_is_the_denoisers_weighted_error(objective):
    random, clean = ExampleRandom(torch.arange(2)), NOISE.flip(0).sin()
    sigma = objective.draw_sigma(random)
    denoised = objective.denoise(network, clean + sigma.view(-1, 1, 1, 1) * NOISE, sigma)
    wanted = objective.loss_weight(sigma) * (denoised - clean).square().mean((1, 2, 3))
    torch.testing.assert_close(objective.loss(network, clean, random, NOISE), wanted, rtol=1e-4, atol=0)


def test_dpmpp_2m_under_edm_is_diffusers():
    scheduler = EDMDPMSolverMultistepScheduler()
    scheduler.set_timesteps(9)
    x = NOISE * scheduler.sigmas[0]
    for time in scheduler.timesteps:
        x = scheduler.step(network(scheduler.scale_model_input(x, time), time), time, x).prev_sample
    torch.testing.assert_close(
        EDM().sample(network, NOISE, EDMSampling(steps=9, solver="dpmpp_2m")), x, rtol=1e-4, atol=1e-4
    )


def test_dpmpp_2m_under_a_flow_is_diffusers():
    scheduler = DPMSolverMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    scheduler.set_timesteps(9)
    scheduler.sigmas, x = torch.tensor(flow_times(9, 1.0)), NOISE
    for index, time in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        x = scheduler.step(network(x, time), index, x).prev_sample
    torch.testing.assert_close(Flow().sample(network, NOISE, FlowSampling(steps=9, solver="dpmpp_2m", mu=1)), x)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("dpmpp_2m", 2)])
def test_the_order_of_convergence(solver, order):
    """For data from N(0, 1/4), the best F is 0, and x falls as √(σ² + 1/4)."""

    def error(steps):
        options = EDMSampling(steps=steps, solver=solver)
        return abs(EDM().sample(lambda x, *_: 0 * x, torch.ones(1, 1), options).item() - 40 / math.hypot(80, 0.5))

    assert math.log2(error(40) / error(80)) == pytest.approx(order, abs=0.2)


def test_guidance_is_asked_for_only_within_its_interval():
    guided = []

    def noting(x, time, guide):
        guided.extend([time[0].item()] * bool(guide))
        return x

    Flow().sample(noting, NOISE, FlowSampling(steps=4, guidance=2, guidance_interval=(0.3, 0.75)))
    assert guided == [0.75, 0.5]


@pytest.mark.parametrize("solver", ["heun", "dpmpp_2m"])
def test_predicting_the_clean_image_samples_a_gaussian(solver):
    """For data from N(0, s²), the best estimate of x₀ is (1 − t)·s²·x / ((1 − t)²·s² + t²), and ε flows to s·ε."""

    def best(x, time, guide):
        t = time.view(-1, 1, 1, 1)
        return (1 - t) * 4 * x / ((1 - t) ** 2 * 4 + t**2)

    found = CleanFlow().sample(best, NOISE, FlowSampling(steps=20, solver=solver))
    torch.testing.assert_close(found, 2 * NOISE, rtol=0.02, atol=0)


@pytest.mark.parametrize("steps", [2, 50])
def test_a_perfect_prediction_of_the_clean_image_leaves_no_noise(steps):
    found = CleanFlow().sample(lambda x, time, guide: torch.ones_like(x), NOISE, FlowSampling(steps=steps))
    torch.testing.assert_close(found, torch.ones_like(NOISE))
