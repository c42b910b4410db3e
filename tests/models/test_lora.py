"""Our forward pass of a LoRA, and checkpointing a share of the blocks."""

import pytest
import torch
from peft.tuners import lora
from torch import nn

from lightning_diffusion.models.adapters.lora import Adapter
from lightning_diffusion.training.acceleration import recompute_activations


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]
)
def test_it_equals_pefts(dtype, autocast):
    torch.manual_seed(0)
    network, x = nn.Sequential(nn.Linear(32, 48, dtype=dtype)), torch.randn(2, 5, 32, dtype=dtype, requires_grad=True)
    Adapter(4, 3).add_to(network, ["0"])
    layer = network[0]
    nn.init.normal_(layer.lora_B.default.weight)
    results = []
    for forward in (type(layer).forward, lora.Linear.forward):
        with torch.autocast("cpu", enabled=autocast):
            y = forward(layer, x)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *layer.lora_A.parameters(), *layer.lora_B.parameters()])])
    assert type(layer).forward is not lora.Linear.forward
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=theirs.abs().max().item() * (0.02 if autocast else 1e-6))


@pytest.mark.parametrize(("share", "count"), [(True, 10), (0.3, 3), (0.7, 7), (0.01, 1), (0, 0)])
def test_the_first_share_of_the_blocks_is_recomputed(share, count):
    blocks, calls = [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(10)], []
    for place, block in enumerate(blocks):
        block[0].register_forward_pre_hook(lambda *_, place=place: calls.append(place))
    recompute_activations(blocks, share)
    nn.Sequential(*blocks)(torch.ones(1, 2)).sum().backward()
    assert calls[10:] == list(reversed(range(count)))
