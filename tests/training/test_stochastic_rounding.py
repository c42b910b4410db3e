import pytest
import torch
from torch import nn

from lightning_diffusion.training import stochastic_rounding
from lightning_diffusion.training.muon import Muon
from lightning_diffusion.training.stochastic_rounding import round_stochastically, rounded
from tests.running import checkpoint, train


def test_a_value_goes_to_its_neighbours_with_the_right_odds():
    torch.manual_seed(0)
    for value, near, far in ((1 + 2**-9, 1, 1 + 2**-7), (-(4 + 2**-7), -4, -(4 + 2**-5))):
        found = rounded(torch.full((40_000,), value)).float()
        assert set(found.tolist()) == {near, far} and (found == far).float().mean() == pytest.approx(0.25, abs=0.01)
    exact = torch.tensor([0.0, 0.5, -3.0, torch.inf])
    assert torch.equal(rounded(exact.clone()).float(), exact)


def stepped(make, dtype, stochastic):
    weights = [nn.Parameter(torch.ones(40, 50, dtype=dtype)) for _ in range(3)]
    optimizer, count = (
        make([{"params": weights[:2]}, {"params": weights[2:], "lr": 2e-4}], lr=1e-4, weight_decay=0),
        [0],
    )
    if stochastic:
        round_stochastically(optimizer, lambda: count[0])
    for count[0] in range(100):
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    return [weight.float().mean().item() for weight in weights], optimizer


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD, Muon])
def test_small_updates_add_up_as_in_fp32(make, monkeypatch):
    monkeypatch.setattr(stochastic_rounding, "_VALUES_AT_ONCE", 3000)
    found, optimizer = stepped(make, torch.bfloat16, True)
    assert found == pytest.approx(stepped(make, torch.float32, False)[0], abs=6e-4)
    assert stepped(make, torch.bfloat16, False)[0] == [1, 1, 1]
    assert {value.dtype for state in optimizer.state.values() for value in state.values() if value.ndim} <= {
        torch.bfloat16
    }


@pytest.mark.slow
def test_a_run_in_bf16_true_moves_its_large_weights(tmp_path):
    words = ["trainer.precision=bf16-true", "optimizer.lr=1e-4", "schedule.warmup_steps=0"]
    before = checkpoint(train(tmp_path / "a", *words, "trainer.max_steps=3"))["state_dict"]
    after = checkpoint(train(tmp_path / "a", *words, "trainer.max_steps=12"))["state_dict"]
    # Near 0.1, bf16's spacing is 5 times this rate.
    assert sum(((before[name] != after[name]) & (before[name].abs() > 0.1)).sum() for name in before) > 10
