"""An exponential moving average of the trainable weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning import LightningModule, Trainer
from pydantic import NonNegativeInt
from torch import Tensor

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.checkpoint.sharded import placed_like
from lightning_diffusion.config.build import Fraction
from lightning_diffusion.errors import UserError
from lightning_diffusion.runtime.sharding import for_saving, local
from lightning_diffusion.training.lightning_internals import callbacks_of
from lightning_diffusion.training.optimization import optimizers_average
from lightning_diffusion.training.weights import trainable_parameters


class EMA(StepCallback):
    """Keeps an exponential moving average of the weights: in float32, sharded like them, and saved as `ema`.

    Args:
        decay: The decay of the average.
        warmup: Limits the decay of update n to (1 + n)/(10 + n), so that the random start is soon forgotten.
        start_step: For this many updates, the average is a copy of the weights.
    """

    def __init__(self, decay: Fraction = 0.9999, warmup: bool = True, start_step: NonNegativeInt = 0) -> None:
        self.decay, self.warmup, self.start_step = decay, warmup, start_step
        self.average: dict[str, Tensor] = {}
        # The EMA's starting values. With None, it starts from the model's weights.
        self.initial: Mapping[str, Tensor] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainable = trainable_parameters(self.module)
        if self.initial is None and trainer.global_step and self.average:  # The same Trainer is fitting again.
            self.initial = self.average
        if self.initial is None:
            start: Mapping[str, Tensor] = trainable
        elif missing := trainable.keys() - self.initial.keys():
            raise UserError(f"The stored average has no {min(missing)}, so it belongs to another model.")
        else:
            start = placed_like(self.initial, trainable)
        self.average = {name: tensor.detach().to(torch.float32, copy=True) for name, tensor in start.items()}
        self._parameters, self._averages = list(trainable.values()), [local(t) for t in self.average.values()]
        self.initial = None

    def _weights(self) -> list[Tensor]:
        return [local(parameter) for parameter in self._parameters]  # Not cached: FSDP may move its shards.

    def on_step_end(self) -> None:
        if not self.module.stepping.updated:
            return
        updates = self.module.progress.updates
        decay = min(self.decay, (1 + updates) / (10 + updates)) if self.warmup else self.decay
        rate = 1.0 if updates <= self.start_step else 1 - decay
        torch._foreach_lerp_(self._averages, [weight.float() for weight in self._weights()], rate)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the EMA weights in within the block. The live weights are restored exactly, even after an error."""
        live = [weight.clone() for weight in self._weights()]
        try:
            torch._foreach_copy_(self._weights(), self._averages)
            yield
        finally:
            torch._foreach_copy_(self._weights(), live)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.average:
            checkpoint["ema"] = for_saving(self.average)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.initial = checkpoint.get("ema")


def find_ema(trainer: Trainer) -> EMA | None:
    return next(iter(callbacks_of(trainer, EMA)), None)


def best_weights(trainer: Trainer) -> AbstractContextManager[None]:
    """Returns a context that uses the EMA if any, else a schedule-free optimizer's average, else the live weights."""
    ema = find_ema(trainer)
    return ema.applied() if ema else optimizers_average(trainer.optimizers)
