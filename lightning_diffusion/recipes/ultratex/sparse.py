"""Top-k block-sparse attention: the selection rule of SLA (Zhang et al., 2025), without its linear branch.

Tensors are (heads, tokens, width). Only the table of block scores, 1/8,192 of the full matrix, grows quadratically.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.torch_version import TorchVersion
from torch.utils.flop_counter import register_flop_formula

from lightning_diffusion.files.cache_location import move_out_of_home

QUERY_BLOCK, KEY_BLOCK = 128, 64

_SCORES_AT_ONCE = 2**19  # enough to keep the cores busy, and few enough for their caches
# Before 2.14, torch's backward kernels may refuse key blocks below 128. Pairs of blocks are then visited and masked.
_FLEX_TILE = KEY_BLOCK if TorchVersion(torch.__version__) >= "2.14" else 2 * KEY_BLOCK


def sparse_attention(query: Tensor, key: Tensor, value: Tensor, keep_ratio: float) -> Tensor:
    """Computes softmax attention of each query block over its best `keep_ratio` of the key blocks (at least one)."""
    blocks = (key.shape[1] + KEY_BLOCK - 1) // KEY_BLOCK
    kept = max(1, int(keep_ratio * blocks))
    if kept == blocks:
        return functional.scaled_dot_product_attention(query[None], key[None], value[None])[0]
    chosen = choose_blocks(query, key, kept)
    with torch.autocast(query.device.type, enabled=False):
        return (flex_blocks if query.is_cuda else gathered_blocks)(query, key, value, chosen)


@torch.no_grad()
def choose_blocks(query: Tensor, key: Tensor, kept: int) -> Tensor:
    """Returns each query block's `kept` best key blocks as ascending indices, of shape (heads, query blocks, kept).

    A pair of blocks is scored by the dot product of its mean query and its mean key.
    """
    with torch.autocast(query.device.type, enabled=False):
        scores = _block_means(query, QUERY_BLOCK) @ _block_means(key, KEY_BLOCK).mT
    return scores.topk(kept, sorted=False).indices.sort().values


def _padded(x: Tensor, multiple: int) -> Tensor:
    return functional.pad(x, (0, 0, 0, -x.shape[1] % multiple))


def _block_means(x: Tensor, size: int) -> Tensor:
    counts = (x.shape[1] - torch.arange(0, x.shape[1], size, device=x.device)).clamp(max=size)
    return _padded(x, size).unflatten(1, (-1, size)).sum(2, dtype=torch.float32) / counts[:, None]


def gathered_blocks(query: Tensor, key: Tensor, value: Tensor, chosen: Tensor) -> Tensor:
    """Computes block-sparse attention on any device, by gathering the chosen keys for a few query blocks at a time."""
    heads, count, width = query.shape
    blocks = [
        _padded(x, size).reshape(-1, size, width)
        for x, size in ((query, QUERY_BLOCK), (key, KEY_BLOCK), (value, KEY_BLOCK))
    ]
    per_head = len(blocks[1]) // heads
    places = torch.arange(per_head * KEY_BLOCK, device=key.device).view(-1, KEY_BLOCK)
    bias = torch.where(places < key.shape[1], 0, -math.inf).to(key.dtype).repeat(heads, 1)
    rows = chosen + per_head * torch.arange(heads, device=key.device)[:, None, None]
    return _gathered(*blocks, bias, rows.flatten(0, 1)).view(heads, -1, width)[:, :count]


def attend_gathered(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rows: Tensor) -> Tensor:
    output = query.new_empty(query.shape)
    for chunk, _, (q, k, v, mask) in _chunks(query, key, value, bias, rows):
        output[chunk] = functional.scaled_dot_product_attention(q[None], k[None], v[None], mask[None])[0]
    return output


def gathered_gradients(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rows: Tensor, output: Tensor, incoming: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `attend_gathered` with respect to the queries, keys and values.

    With weights P = softmax(S): dV = Pᵀ·dO, and dS = P ∘ (dO·Vᵀ − rowsum(dO ∘ O)). The keys and values are gathered
    again, since saving all of the forward pass's copies would take quadratic memory.
    """
    to_query, to_key, to_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (query, key, value))
    scale, block = output.shape[2] ** -0.5, to_key.shape[1:]
    for chunk, wanted, inputs in _chunks(query, key, value, bias, rows):
        q, k, v, mask, to_output = (x.float() for x in (*inputs, incoming[chunk]))
        weights = torch.baddbmm(mask, q, k.mT, alpha=scale).softmax(2)
        to_scores = (to_output @ v.mT).sub_((to_output * output[chunk]).sum(2, keepdim=True)).mul_(weights)
        to_query[chunk] = to_scores @ k
        to_key.index_add_(0, wanted, (to_scores.mT @ q).view(-1, *block))
        to_value.index_add_(0, wanted, (weights.mT @ to_output).view(-1, *block))
    return to_query.mul_(scale).to(query.dtype), to_key.mul_(scale).to(key.dtype), to_value.to(value.dtype)


# Custom operators hide their loops from torch.compile, which would unroll them anew for each sequence length.
_gathered = torch.library.custom_op("lightning_diffusion::gathered", attend_gathered, mutates_args=())
_gradients = torch.library.custom_op("lightning_diffusion::gathered_gradients", gathered_gradients, mutates_args=())
_gathered.register_fake(lambda query, *_: query.new_empty(query.shape))
_gradients.register_fake(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
_gathered.register_autograd(
    lambda context, incoming: (*_gradients(*context.saved_tensors, incoming), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output),
)


def _count_products(operator: Any, products: int) -> None:
    def flops(query: torch.Size, key: torch.Size, value: torch.Size, bias: Any, rows: Any, *_: Any, **__: Any) -> int:
        return 2 * products * query.numel() * rows[1] * KEY_BLOCK

    register_flop_formula(operator)(flops)


_count_products(torch.ops.lightning_diffusion.gathered, 2)
_count_products(torch.ops.lightning_diffusion.gathered_gradients, 5)


def _chunks(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rows: Tensor
) -> Iterator[tuple[slice, Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]]:
    """Yields a slice of the query blocks, the indices of their key blocks, and their (query, key, value, mask)."""
    length, width = rows.shape[1] * KEY_BLOCK, key.shape[2]
    step = max(torch.get_num_threads(), _SCORES_AT_ONCE // (length * QUERY_BLOCK))
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        wanted = rows[chunk].flatten()
        keys, values = (x.index_select(0, wanted).view(-1, length, width) for x in (key, value))
        yield chunk, wanted, (query[chunk], keys, values, bias[wanted].view(-1, 1, length))


def flex_blocks(query: Tensor, key: Tensor, value: Tensor, chosen: Tensor, tile: int = _FLEX_TILE) -> Tensor:
    """Computes block-sparse attention on CUDA with compiled `flex_attention`, which skips tiles of unchosen blocks."""
    count, keys = query.shape[1], key.shape[1]
    query, key, value = (_padded(x, QUERY_BLOCK)[None] for x in (query, key, value))
    real = torch.arange(key.shape[2], device=key.device) < keys
    table = real.new_zeros(*chosen.shape[:2], key.shape[2] // KEY_BLOCK).scatter_(2, chosen, True)
    whole = (table & real.view(-1, KEY_BLOCK).all(1)).unflatten(2, (-1, tile // KEY_BLOCK)).all(3)
    partial = table.unflatten(2, (-1, tile // KEY_BLOCK)).any(3) & ~whole

    def allowed(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        # The tiles already encode the choice, and reading the table would overflow a consumer GPU's shared memory.
        if tile == KEY_BLOCK:
            return real[column]
        return table[head, row // QUERY_BLOCK, column // KEY_BLOCK] & real[column]

    mask = BlockMask.from_kv_blocks(
        *_listed(partial), *_listed(whole), BLOCK_SIZE=(QUERY_BLOCK, tile), mask_mod=allowed
    )
    # When the mask reads the table, the usual three pipeline stages do not fit in shared memory either.
    options: Any = None if tile == KEY_BLOCK else {"fwd_num_stages": 2}
    if torch.compiler.is_compiling():  # The enclosing transformer block is already being compiled.
        return cast(Tensor, flex_attention(query, key, value, block_mask=mask, kernel_options=options))[0, :, :count]
    # Evaluation turns compilation off, and uncompiled `flex_attention` would build the whole score matrix.
    with torch.compiler.set_stance("default"):
        return _compiled_flex()(query, key, value, block_mask=mask, kernel_options=options)[0, :, :count]


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a boolean table as `BlockMask` takes it: each row's number of true tiles, and its columns, true first."""
    return tiles.sum(2, dtype=torch.int32)[None], tiles.byte().argsort(dim=2, descending=True, stable=True).int()[None]


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    move_out_of_home("TRITON_HOME", "triton")
    # Every asset has its own length. `fullgraph` makes a failure to compile an error, not a dense fallback.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(flex_attention, fullgraph=True)
