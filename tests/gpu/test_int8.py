import pytest
import torch

from lightning_diffusion.models import int8
from tests.models.test_int8 import error, layers


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 16, 77])
def test_both_passes_keep_cudas_rules_on_shapes_and_layouts(tokens, dtype):
    (plain, packed), x, incoming = layers(768, 520), torch.randn(1, 768, tokens).mT, torch.randn(1, tokens, 520)
    packed.cuda().int8_products, on_gpu = True, x.cuda().requires_grad_()
    with torch.autocast("cuda", dtype):
        y = packed(on_gpu)
    y.backward(incoming.to(y))
    assert packed.rotation is not None
    assert error(y.cpu(), plain(x)) < 0.015 and error(on_gpu.grad.cpu(), incoming @ plain.weight) < 0.015


@pytest.mark.parametrize(
    ("capability", "fast"), [((7, 5), False), ((8, 0), False), ((8, 6), True), ((9, 0), False), ((12, 0), True)]
)
def test_the_rule_for_gpus(capability, fast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert int8.is_fast_in_int8(torch.device("cuda")) == fast
