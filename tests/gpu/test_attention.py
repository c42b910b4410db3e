import pytest
import torch

from lightning_diffusion.recipes.ultratex import sparse
from tests.recipes.ultratex.test_attention import allowed_keys, assert_same_with_gradients, inputs, masked


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.bfloat16, 0.1)])
def test_the_cuda_kernel_equals_masked_attention(dtype, tolerance):
    for length in (65, 700, 1500):
        leaves = inputs(length, "cuda", width=128)
        rounded = [x.to(dtype) for x in leaves]
        wanted = masked(*(x.to(dtype).float() for x in leaves), allowed_keys(*rounded[:2], 0.3))
        assert_same_with_gradients(
            sparse.sparse_attention(*rounded, 0.3).float(), wanted, leaves, tolerance, tolerance / 10
        )
