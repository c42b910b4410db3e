"""UltraTex's attention compiles for each generation of card, within its shared memory."""

import pytest
import torch

from tests.forks import in_a_fork
from tests.simulated import needs_cuda_build
from tests.simulated.driver import SHARED_MEMORY

pytestmark = [pytest.mark.slow, needs_cuda_build]


def shared_memory_of_attention(capability, tile):
    from torch._subclasses import FakeTensorMode

    from lightning_diffusion.recipes.ultratex import sparse
    from tests.simulated.compiler import ahead_of_time

    backend, shared = ahead_of_time(capability)
    compiled = torch.compile(sparse.flex_attention, fullgraph=True, backend=backend)
    sparse._compiled_flex = lambda: compiled
    with FakeTensorMode(allow_non_fake_inputs=True):
        parts = [torch.empty(32, 18_000, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
        sparse.flex_blocks(*parts, sparse.choose_blocks(*parts[:2], 56), *tile).sum().backward()
    return shared


@pytest.mark.parametrize(
    ("capability", "tile"),
    [
        ((8, 9), [128]),
        *(pytest.param(one, [], marks=[] if one == (8, 6) else [pytest.mark.thorough]) for one in SHARED_MEMORY),
    ],
    ids=str,
)
def test_both_passes_fit(capability, tile):
    """Tiles of 128 are those of torch before 2.14."""
    forward, backward = in_a_fork(shared_memory_of_attention, capability, tile)
    print(forward, backward)
    assert 0 < min(forward, backward) <= max(forward, backward) <= SHARED_MEMORY[capability]
