"""Compilation and activation checkpointing, applied from outside and in place, so that weights keep their names."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from lightning import Trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_diffusion.errors import UserError, first_line, suggestion
from lightning_diffusion.files.cache_location import move_out_of_home
from lightning_diffusion.training.module import DiffusionModule

log = logging.getLogger(__name__)

_CUDA_GRAPHS = "reduce-overhead"

M = TypeVar("M", bound=DiffusionModule)


def accelerate(module: M, *, compile: bool | str = False, activation_checkpointing: bool | float = False) -> M:
    """Applies activation checkpointing and compilation to a `DiffusionModule`'s blocks."""
    if activation_checkpointing:
        recompute_activations(module.checkpointed_blocks or module.blocks(), activation_checkpointing)
    if compile:
        swapped = module.frozen_base.swapped if module.frozen_base else []  # Their copies cannot be part of a graph.
        blocks = [block for block in module.blocks() if block not in swapped]
        compile_blocks(blocks, "inductor" if compile is True else compile, module.fixed_shapes)
    return module


def recompute_activations(blocks: Iterable[nn.Module], share: float = 1.0) -> None:
    """Turns on activation checkpointing, which keeps only a block's inputs, for the first `share` of the blocks.

    The backward pass has then freed the other blocks' activations before it recomputes any.
    """
    blocks = list(blocks)
    for block in blocks[: math.ceil(round(share * len(blocks), 6))]:
        block.forward = _recomputed(block.forward)


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A function of our own: given a partial of torch's, the compiler silently skips the block.
    def run(*args: Any, **kwargs: Any) -> Any:
        if (
            not torch.is_grad_enabled()
        ):  # Nothing is kept anyway, and torch.func's derivatives cannot pass a checkpoint.
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return run


def chosen_compiler(asked: bool | str, trainer: Trainer) -> bool | str:
    """Resolves the `compile` setting.

    `auto` compiles on a GPU whose compiler works, unless the run is deterministic.
    """
    device, sharded = trainer.strategy.root_device, getattr(trainer.strategy, "strategy_name", "") == "fsdp2"
    if asked == _CUDA_GRAPHS and (device.type != "cuda" or sharded or trainer.accumulate_grad_batches > 1):
        # A graph writes its gradients to the same memory each time, and expects its weights to stay where they are.
        raise UserError(f"compile={asked} needs a GPU, and neither FSDP nor gradient accumulation. Use compile=true.")
    if asked != "auto":
        return asked
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return False
    torch.cuda.set_device(device)  # Before Lightning does, or every rank would take memory on the first GPU.
    if fault := compiler_fault(device):
        log.warning("Training without compilation, which is slower, because torch.compile fails here: %s", fault)
        return False
    log.info("The first steps compile the network, which can take minutes. compile=false turns that off.")
    # A block that fails to compile then runs eagerly, with torch's warning.
    torch._dynamo.config.suppress_errors = torch._functorch.config.force_non_lazy_backward_lowering = True
    return True


def compiler_fault(device: torch.device) -> str | None:
    """Returns why torch.compile fails here, or None.

    Only a trial covers Triton, the C compiler, headers and GPU age.
    """
    move_out_of_home("TRITON_HOME", "triton")
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # Each of those fails in its own way.
        return first_line(error)
    return None


def compile_blocks(blocks: Iterable[nn.Module], backend: str, fixed_shapes: bool) -> None:
    """Compiles each block separately.

    Equal blocks share a graph, so a deep network compiles as fast as a shallow one.
    """
    from torch.compiler import list_backends

    if backend not in (known := [*list_backends(exclude_tags=()), _CUDA_GRAPHS]):
        raise UserError(f"compile={backend} is not true, false or a backend. {suggestion(backend, known)}")
    if backend == _CUDA_GRAPHS and not fixed_shapes:
        raise UserError(f"compile={backend} needs batches of one shape, and this run's vary. Use compile=true.")
    if torch.cuda.is_available():
        move_out_of_home("TRITON_HOME", "triton")
    # One function serves blocks of many sizes, and past this limit torch would stop compiling it.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    options = {"mode" if backend == _CUDA_GRAPHS else "backend": backend}
    for block in blocks:
        # Otherwise blocks that differ in size, such as an encoder's and a decoder's, share a slower, general graph.
        block.compile(**options, dynamic=False if fixed_shapes else None)
