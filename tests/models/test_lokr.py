"""LoKr against peft's, and LoRA dropout."""

from copy import deepcopy

import pytest
import torch
from peft import LoKrConfig, inject_adapter_in_model
from peft.tuners.lokr.layer import factorization
from torch import nn

from lightning_diffusion.models.adapters.dropout import RankDropout
from lightning_diffusion.models.adapters.lokr import smaller_factor
from lightning_diffusion.models.adapters.lora import Adapter, merge_adapters, set_strength


@pytest.mark.parametrize("limit", [-1, 1, 4, 6, 8, 16, 64])
def test_the_factors_are_pefts(limit):
    for size in (1, 7, 48, 96, 128, 320, 360, 3072, 3840, 9216, 27648):
        assert smaller_factor(size, limit) == min(factorization(size, limit)), size


@pytest.mark.parametrize("rank", [2, 100])
@pytest.mark.parametrize("kernel", [None, 1, 3])
def test_it_equals_pefts_in_both_passes_and_when_merged(rank, kernel):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(32, 48, kernel, padding=kernel // 2) if kernel else nn.Linear(32, 48))
    x = torch.randn(2, 32, 5, 32, requires_grad=True)
    plain, config = ours(x), LoKrConfig(r=rank, alpha=3, decompose_factor=4, target_modules=["0"])
    theirs = inject_adapter_in_model(config, deepcopy(ours))
    Adapter(rank, 3, "lokr", 4).add_to(ours, ["0"])
    assert torch.equal(ours(x), plain)
    pairs = [(weight, getattr(theirs[0], name)["default"]) for name, weight in ours[0].named_parameters(recurse=False)]
    for own, other in pairs:
        other.data = nn.init.normal_(own).data.view_as(other)
    found, wanted = ours(x), theirs(x)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(y.sin().sum(), [x, *(pair[n] for pair in pairs)]) for n, y in enumerate((found, wanted))
    ]
    for own, other in zip(*gradients, strict=True):
        assert (own.flatten() - other.flatten()).norm() < 1e-3 * other.norm()
    set_strength(ours, 0.5)
    merge_adapters(ours)
    torch.testing.assert_close(ours(x), (plain + wanted) / 2, atol=1e-4, rtol=1e-4)
    assert list(ours.state_dict()) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("layer", [nn.Linear(8, 8), nn.Conv2d(8, 8, 3)], ids=["linear", "convolution"])
def test_dropout_follows_the_step_keeps_the_mean_and_is_off_in_evaluation(layer):
    torch.manual_seed(0)
    network, x = nn.Sequential(layer), torch.randn(1, 8, 8, 8)
    Adapter(16, 16).add_to(network, ["0"])
    nn.init.normal_(network[0].lora_B.default.weight)
    whole, dropout = network(x), RankDropout(network, 0.25)

    def at(step, seed=0):
        dropout.draw(seed, step)
        return network(x)

    assert torch.equal(at(3), at(3)) and not torch.equal(at(3), at(4)) and not torch.equal(at(3), at(3, seed=1))
    outputs, masks = zip(*((at(step), network[0].lora_A.default.kept.clone()) for step in range(400)), strict=True)
    assert (torch.stack(outputs).mean(0) - whole).norm() < 0.06 * whole.norm()
    assert (torch.stack(masks) == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(network.eval()(x), whole)
