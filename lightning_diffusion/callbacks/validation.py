"""The loss on held-out examples."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import NonNegativeInt

from lightning_diffusion import ranks
from lightning_diffusion.callbacks.base import Evaluation
from lightning_diffusion.callbacks.ema import find_ema
from lightning_diffusion.callbacks.preemption import abandon_if_stopping
from lightning_diffusion.data.examples import Examples
from lightning_diffusion.errors import listing
from lightning_diffusion.training.datamodule import DiffusionData

log = logging.getLogger(__name__)


class Validation(Evaluation):
    """Logs `val/loss` and `val/loss_ema`. An example's noise and noise level never change, so only the weights do."""

    def __init__(self, every: NonNegativeInt | None = None) -> None:
        super().__init__(every)
        # Lightning's `limit_val_batches`: a count of batches, or a fraction of the examples.
        self.limit: int | float = 1.0

    def evaluate(self, previews: Path) -> dict[str, float]:
        data: DiffusionData = cast(Any, self.trainer).datamodule
        held_out = data.splits[1]
        total = 0 if held_out is None else len(held_out.indices)
        count = min(total, self.limit * data.batch_size) if isinstance(self.limit, int) else round(total * self.limit)
        if not count:
            return {}
        values = {"val/loss": self._mean_loss(data, count)}
        if ema := find_ema(self.trainer):
            with ema.applied():
                values["val/loss_ema"] = self._mean_loss(data, count)
        return values

    def _mean_loss(self, data: DiffusionData, count: int) -> float:
        def losses(positions: Sequence[int]) -> torch.Tensor:
            abandon_if_stopping(self.trainer)
            return self.module.loss(data.validation_batch(positions).to(self.module.device))["loss"]

        values = torch.cat(list(ranks.map_batches(losses, range(count), data.validation_batch_size)))
        examples = cast(Examples, data.splits[1])
        if bad := [examples.name(examples.indices[place]) for place in (~values.isfinite()).nonzero()[:, 0].tolist()]:
            log.warning("The validation loss is not finite for %s.", listing(bad, 3))
        return values.double().mean().item()
