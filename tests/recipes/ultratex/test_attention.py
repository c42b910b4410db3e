"""Block-sparse attention against masked dense attention, with the blocks chosen by a plain loop."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lightning_diffusion.recipes.ultratex import sparse
from lightning_diffusion.recipes.ultratex.attention import AttentionPattern


def inputs(length, device="cpu", heads=2, width=16):
    generator = torch.Generator().manual_seed(length)
    return [x.to(device).requires_grad_() for x in torch.randn(3, heads, length, width, generator=generator)]


def allowed_keys(query, key, ratio):
    mask = torch.zeros(len(query), query.shape[1], key.shape[1], dtype=torch.bool, device=query.device)
    for head in range(len(query)):
        means = torch.stack([block.float().mean(0) for block in key[head].split(64)])
        for row, block in enumerate(query[head].split(128)):
            for column in (means @ block.float().mean(0)).argsort(descending=True)[: max(1, int(ratio * len(means)))]:
                mask[head, 128 * row : 128 * (row + 1), 64 * column : 64 * (column + 1)] = True
    return mask


def masked(query, key, value, mask):
    return (query @ key.mT / query.shape[-1] ** 0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ value


def assert_same_with_gradients(ours, wanted, leaves, tolerance=2e-5, relative=0):
    torch.testing.assert_close(ours, wanted, atol=tolerance, rtol=0)
    incoming = torch.randn_like(wanted)
    gradients = [torch.autograd.grad(output, leaves, incoming) for output in (ours, wanted)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=relative)


@pytest.mark.parametrize("ratio", [0.01, 0.2, 0.5, 1])
@pytest.mark.parametrize("length", [1, 65, 256, 700])
def test_sparse_equals_masked_attention(length, ratio, monkeypatch):
    monkeypatch.setattr(sparse, "_SCORES_AT_ONCE", 1)  # so that there are several chunks
    query, key, value = leaves = inputs(length)
    mask = allowed_keys(query, key, ratio)
    assert mask.any(-1).all() and mask.all() == (ratio == 1 or length == 1)
    assert_same_with_gradients(sparse.sparse_attention(*leaves, ratio), masked(query, key, value, mask), leaves)


def test_block_causal_attention_is_sparse_only_in_the_target_rows():
    query, key, _ = leaves = inputs(700)
    owner = torch.cat([torch.arange(10), torch.tensor([10] * 280 + [11] * 40 + [12] * 370)])
    mask = (owner[:, None] >= owner).repeat(2, 1, 1)
    mask[:, 330:] = allowed_keys(query, key, 0.3)[:, 330:]
    ours = AttentionPattern(0.3, (10, 290, 330))(*(x.transpose(0, 1)[None] for x in leaves))
    assert_same_with_gradients(ours[0].unflatten(1, (2, -1)).transpose(0, 1), masked(*leaves, mask), leaves)


def test_the_work_is_skipped_in_both_passes_and_counted_as_done(monkeypatch):
    def work(function):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as count:
            function()
        return count.get_total_flops()

    def both_passes(ratio):
        return work(lambda: sparse.sparse_attention(*inputs(1280), ratio).sum().backward())

    # The backward pass works the scores out again: 7 products against 6.
    counted = both_passes(0.2)
    assert counted / both_passes(1) == pytest.approx(0.2 * 7 / 6, rel=0.01)

    def unwrapped(*parts):  # The counter cannot see into an operator.
        output = sparse.attend_gathered(*parts)
        sparse.gathered_gradients(*parts, output, output)
        return output

    monkeypatch.setattr(sparse, "_gathered", unwrapped)
    assert work(lambda: sparse.sparse_attention(*(x.detach() for x in inputs(1280)), 0.2)) == counted


def test_what_is_kept_for_the_backward_pass_grows_linearly():
    def kept(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            sparse.sparse_attention(*inputs(length), 0.2)
        return sum(sizes)

    assert kept(8192) / kept(1024) == pytest.approx(8, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [64, 128])
def test_the_compiled_kernel_equals_masked_attention_while_evaluating(tile):
    """Forward only: on a CPU, `flex_attention` has no backward pass."""
    query, key, value = (x.detach() for x in inputs(700))
    torch.compiler.reset()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        ours = sparse.flex_blocks(query, key, value, sparse.choose_blocks(query, key, 3), tile)
    torch.testing.assert_close(ours, masked(query, key, value, allowed_keys(query, key, 0.3)), atol=2e-5, rtol=0)
