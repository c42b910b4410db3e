"""The few places where the package needs more from a GPU than its tensors."""

import torch

from tests.simulated import kernels


def adapt(values):
    from lightning_diffusion.commands.console import configure_console

    configure_console()  # The libraries read its settings as they are imported.
    from lightning_diffusion.recipes.ultratex import sparse
    from lightning_diffusion.training import acceleration, loaders

    sparse._compiled_flex = lambda: kernels.flex_with_values if values else kernels.flex_without_values
    acceleration.compiler_fault = lambda device: "the GPU is simulated"
    loaders._unchanged = _pinned


def _pinned(batch):
    """The loader would do this, if it saw an accelerator."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)
