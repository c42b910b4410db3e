"""The file for other programs that a run with an adapter writes at each checkpoint."""

from pathlib import Path
from typing import Protocol, cast, runtime_checkable

import torch
from lightning import Trainer

from lightning_diffusion.callbacks.ema import best_weights
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.files.atomic import portable_name
from lightning_diffusion.runtime.sharding import gathered_in_place
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.weights import trainable_parameters


@runtime_checkable
class WritesAdapters(Protocol):
    def write_adapter(self, out: Path) -> None:
        """Writes the adapter as `export` does by default, without changing the module."""


def adapter_path(folder: RunFolder, module: DiffusionModule) -> Path | None:
    """Returns where the adapter of the current step goes, or None if the module has no such file."""
    if not (isinstance(module, WritesAdapters) and module.frozen_base):
        return None
    return folder.adapters / f"{portable_name(folder.path.resolve().name, 100)}-{module.progress.step:08d}.safetensors"


def write_adapter_file(trainer: Trainer, module: DiffusionModule, path: Path) -> None:
    """Writes the weights that `sample` would use. Every rank must call this."""
    # A DoRA's file also depends on the norms of the base's weights.
    names = dict(module.named_parameters()) if module.hparams.adapter == "dora" else trainable_parameters(module)
    with torch.no_grad(), best_weights(trainer), gathered_in_place(module, names):
        if trainer.is_global_zero:
            cast(WritesAdapters, module).write_adapter(path)
