"""Callbacks that count in optimizer steps, not batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer

from lightning_diffusion.training.module import DiffusionModule


class StepCallback(Callback):
    trainer: Trainer
    module: DiffusionModule

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer, self.module = trainer, cast(DiffusionModule, pl_module)

    @property
    def step(self) -> int:
        return self.module.progress.step

    def due(self, every: int | None) -> bool:
        return bool(every and self.step % every == 0)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self.module.stepping.stepped:
            self.on_step_end()

    def on_step_end(self) -> None:
        """Runs after each optimizer step."""


class Evaluation(StepCallback, ABC):
    """A measurement taken every `every` steps and at the end. 0 turns it off, and None follows the run's `eval_every`.

    The `Reporter` calls it on every rank, in evaluation mode and under the run's precision, and logs the results on the
    step's line.
    """

    at_start = False  # whether it is also taken before the first step

    def __init__(self, every: int | None) -> None:
        self.every = every

    def is_due(self) -> bool:
        return self.due(self.every)

    def prepare(self) -> None:
        """Loads what `evaluate` will need. It is called before the first step."""

    def names(self) -> Sequence[str]:
        """Returns the names of the metrics that it will log. It is called after `prepare`."""
        return ()

    @abstractmethod
    def evaluate(self, previews: Path) -> dict[str, float]: ...
