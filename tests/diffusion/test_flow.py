import math

import numpy as np
import pytest
import torch

from lightning_diffusion.diffusion.flow import Flow, flow_times, integrate, shifted


@pytest.mark.parametrize("mu", [0, 0.6935, 1.15, 3.23])
def test_the_schedule_falls_from_1_to_0_as_diffusers_does(mu):
    from diffusers import FlowMatchEulerDiscreteScheduler

    times = flow_times(25, mu)
    assert (times[0], times[-1]) == (1, 0) and np.all(np.diff(times) < 0)
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    scheduler.set_timesteps(sigmas=[1 - k / 25 for k in range(25)], mu=mu)
    np.testing.assert_allclose(times, scheduler.sigmas, atol=1e-6)


def test_the_shift_at_one_half():
    assert shifted(torch.tensor(0.5), 1.15).item() == pytest.approx(0.75951, abs=1e-5)


@pytest.mark.parametrize("steps", [1, 3, 25])
def test_euler_recovers_the_data_from_an_oracle(steps):
    clean, noise = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(integrate(lambda x, t: (x - clean) / t, noise, flow_times(steps, 1.15)), clean)
    noisy, time, target, _ = Flow(draw_time=lambda _: torch.tensor([0.2, 0.5, 1.0])).noised(clean, noise, None)
    torch.testing.assert_close((noisy - clean) / time[:, None], target)


def test_the_midpoint_rule_carries_noise_to_a_gaussian_of_the_right_width():
    def exact(x, t):
        return x * (t - (1 - t) * 0.25) / (t**2 + (1 - t) ** 2 * 0.25)

    assert math.isclose(integrate(exact, torch.ones(1), flow_times(15), "midpoint").item(), 0.5, abs_tol=1e-3)
    errors = [abs(integrate(exact, torch.ones(1), flow_times(steps), "heun").item() - 0.5) for steps in (30, 60)]
    assert 3.5 < errors[0] / errors[1] < 4.5
