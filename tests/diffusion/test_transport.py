import pytest
import torch
from scipy.optimize import linear_sum_assignment

from lightning_diffusion.diffusion.transport import squared_distances, transport_divergence, transport_plan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_plan_has_uniform_marginals_and_tends_to_the_best_assignment():
    a, b = torch.rand(2, 12, 3, dtype=torch.float64)
    costs = squared_distances(a, b)
    torch.testing.assert_close(costs, torch.cdist(a, b) ** 2)
    plan = transport_plan(costs, entropy=0.002, rounds=3000)
    for axis in (0, 1):
        assert plan.sum(axis).tolist() == pytest.approx([1 / 12] * 12, abs=1e-3)
    assert (plan * costs).sum().item() == pytest.approx(costs[linear_sum_assignment(costs)].mean().item(), rel=0.02)


def test_the_divergence_is_near_zero_only_for_one_distribution_and_has_no_unit():
    ours, real = torch.randn(2, 100, 16, 8)
    assert abs(transport_divergence(ours, real).mean()) < 0.02
    for wrong in (ours + 1, ours * 0.2, ours * 3):
        assert transport_divergence(wrong, real).mean() > 0.1
    moved = transport_divergence(50 * ours + 1000, 50 * real + 1000)
    torch.testing.assert_close(moved, transport_divergence(ours, real), atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [2, 5])
def test_copies_of_one_picture_give_finite_gradients(size):
    for ours in (torch.randn(size, 4), torch.ones(size, 4)):
        transport_divergence(ours.requires_grad_(), torch.ones(size, 4)).backward()
        assert ours.grad.isfinite().all()


def test_a_generator_covers_a_ring_of_eight_gaussians():
    angles = torch.arange(8) * torch.pi / 4
    centres = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    layers = torch.nn.Linear(2, 64), torch.nn.SiLU(), torch.nn.Linear(64, 64), torch.nn.SiLU(), torch.nn.Linear(64, 2)
    generator = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(generator.parameters(), 5e-3)
    for _ in range(400):
        real = centres[torch.randint(8, (4, 64))] + 0.1 * torch.randn(4, 64, 2)
        optimizer.zero_grad()
        transport_divergence(generator(torch.randn(4, 64, 2)), real).mean().backward()
        optimizer.step()
    samples = generator(torch.randn(2000, 2))
    assert torch.cdist(samples, centres).argmin(1).bincount(minlength=8).min() > 175
    assert (samples.norm(dim=1) - 2).abs().median() < 0.25
