"""The simulation notices what it is there to notice."""

import pytest
import torch

from tests.forks import in_a_fork
from tests.simulated import needs_cuda_build, simulate

pytestmark = needs_cuda_build


def check_rules(values):
    simulate(values)
    x, layer = torch.ones(256, 1024, device="cuda"), torch.nn.Linear(1024, 4).cuda()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(1024)
    with torch.autocast("cuda", torch.bfloat16):
        assert (layer(x).dtype, layer(x).softmax(1).dtype) == (torch.bfloat16, torch.float32)
    before = torch.cuda.memory_allocated()
    view = (x + 1)[:1]
    assert torch.cuda.memory_allocated() - before == 2**20
    del view
    assert torch.cuda.memory_allocated() == before
    torch.cuda.set_sync_debug_mode("error")
    torch.ones(3).to("cuda", non_blocking=True)
    for waiting in (x.cpu, x.sum().item, torch.ones(3).cuda, lambda: x[x > 0]):
        with pytest.raises(RuntimeError, match="synchronizing"):
            waiting()
    torch.cuda.set_sync_debug_mode("default")
    return x.sum().item()


@pytest.mark.parametrize(("values", "total"), [(True, 2**18), (False, 1)])
def test_mixed_devices_autocast_memory_and_waits(values, total):
    assert in_a_fork(check_rules, values) == total
