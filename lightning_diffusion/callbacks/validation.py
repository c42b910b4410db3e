"""Running Lightning's validation loop at an interval of optimizer steps."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from pydantic import NonNegativeInt
from torch import Tensor

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.callbacks.base import Evaluation
from lightning_diffusion.callbacks.ema import find_ema
from lightning_diffusion.callbacks.preemption import abandon_if_stopping
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.recovery import recovered

log = logging.getLogger(__name__)


class Validation(Evaluation):
    """Schedules validation and adds `val/loss_ema`. The `Reporter` runs the loop, where the module logs `val/loss`.

    Args:
        every: The steps between validations; by default `eval_every`.
    """

    def __init__(self, every: NonNegativeInt | None = None) -> None:
        super().__init__(every)
        self._not_finite: list[int] = []

    def prepare(self) -> None:
        self.batches = self.module.run.data.val_dataloader()

    def names(self) -> Sequence[str]:
        if not self.batches:
            return ()
        return ["val/loss", "val/loss_ema"] if find_ema(self.trainer) else ["val/loss"]

    def evaluate(self, previews: Path) -> dict[str, float]:
        if not self.batches or not (ema := find_ema(self.trainer)):
            return {}
        mine = []
        with ema.applied():
            for batch in self.batches:
                abandon_if_stopping(self.trainer)
                batch = recovered(self.module.run.data, batch)
                losses = self.module.loss(batch.to(self.module.device))["loss"]
                mine += [] if batch.is_filler else losses.tolist()
        everyones = [loss for share in ranks.gather(mine) for loss in share]
        return {"val/loss_ema": sum(everyones) / len(everyones)}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(outputs, Tensor) and outputs.ndim == 1 and self.module.run.data:
            finite = outputs.isfinite().tolist()
            self._not_finite += [index for index, good in zip(batch.plan.indices, finite, strict=False) if not good]
        if self.module.run.data and not trainer.sanity_checking:
            abandon_if_stopping(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if bad := [index for share in ranks.gather(self._not_finite) for index in share]:
            names = [self.module.run.data.splits[1].name(index) for index in bad]
            log.warning("The validation loss is not finite for %s.", fault_list(names))
        self._not_finite = []
