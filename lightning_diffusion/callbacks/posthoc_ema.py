"""Tracking and saving the two EMAs from which `ema_length=` rebuilds an EMA of any length."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from pydantic import NonNegativeInt
from torch import Tensor

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.checkpoint.posthoc_ema import FOLDER, LENGTHS, exponent, write_snapshot
from lightning_diffusion.checkpoint.sharded import placed_like
from lightning_diffusion.runtime.sharding import for_saving, local
from lightning_diffusion.training.weights import trainable_parameters

log = logging.getLogger(__name__)


class PostHocEMA(StepCallback):
    """Writes snapshots to the run's `ema` folder, from which `ema_length=` rebuilds an EMA of any length.

    Args:
        every: The steps between snapshots; 0 turns them off.
    """

    def __init__(self, every: NonNegativeInt = 0) -> None:
        self.every = every
        self.averages: dict[str, Tensor] = {}
        self._examples = 0  # since tracking began
        self._snapshots: list[dict[str, Any]] = []
        self._restored: dict[str, Tensor] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.every:
            return
        if self.step and not self._restored:
            log.info("Post-hoc averages begin at step %s, so their lengths are shares of what follows.", self.step)
        trainable = trainable_parameters(self.module)
        self._tracked = []
        for length in LENGTHS:
            weights = {f"{length}/{name}": weight for name, weight in trainable.items()}
            for key, start in (placed_like(self._restored, weights) if self._restored else weights).items():
                self.averages[key] = start.detach().to(torch.float32, copy=True)
            self._tracked.append((exponent(length), [local(self.averages[f"{length}/{name}"]) for name in trainable]))
        self._parameters, self._position, self._restored = list(trainable.values()), self.module.progress.position, {}

    def on_step_end(self) -> None:
        if not self.every:
            return
        before, position = self._examples, self.module.progress.position
        self._examples, self._position = before + position - self._position, position
        weights = [local(parameter).float() for parameter in self._parameters]
        for gamma, averages in self._tracked:
            torch._foreach_lerp_(averages, weights, 1 - (before / self._examples) ** (gamma + 1))
        if self.due(self.every):
            self.module.stepping.flush_losses(self.trainer)  # A run that has diverged saves nothing.
            averages_whole = for_saving(self.averages)
            if self.trainer.is_global_zero:
                folder = Path(self.trainer.default_root_dir) / FOLDER
                self._snapshots.append(write_snapshot(folder, self.step, self._examples, averages_whole))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.every:
            averages = for_saving(self.averages)
            checkpoint["posthoc_ema"] = {"examples": self._examples, "snapshots": self._snapshots, "averages": averages}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.every and (state := checkpoint.get("posthoc_ema")):
            self._examples, self._snapshots, self._restored = state["examples"], state["snapshots"], state["averages"]
