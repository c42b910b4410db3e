"""Compilation and activation checkpointing, applied from outside and in place, so that weights keep their names."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.files.cache_location import move_out_of_home


def recompute_activations(blocks: Iterable[nn.Module]) -> None:
    """Keep only each block's inputs for the backward pass."""
    for block in blocks:
        block.forward = _recomputed(block.forward)


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A function of our own: given a partial of torch's, the compiler passes over the block without a word.
    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return run


def compile_blocks(blocks: Iterable[nn.Module], backend: str, fixed_shapes: bool) -> None:
    """Block by block: equal blocks share one graph, so a deep network compiles as fast as a shallow one."""
    from torch.compiler import list_backends

    if backend not in (known := list_backends(exclude_tags=())):
        raise UserError(f"compile={backend} is not true, false or a backend. {suggestion(backend, known)}")
    if torch.cuda.is_available():
        move_out_of_home("TRITON_HOME", "triton")
    # One function serves blocks of many sizes, and past this limit torch would stop compiling it.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    for block in blocks:
        # Otherwise blocks that differ in size, such as an encoder's and a decoder's, share a slower, general graph.
        block.compile(backend=backend, dynamic=False if fixed_shapes else None)
