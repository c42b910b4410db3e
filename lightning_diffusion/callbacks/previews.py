"""Sampling preview images during training."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from lightning_diffusion.callbacks.base import Evaluation
from lightning_diffusion.callbacks.ema import best_weights
from lightning_diffusion.callbacks.preemption import abandon_if_stopping
from lightning_diffusion.errors import DataError
from lightning_diffusion.files.images import save_png
from lightning_diffusion.sampling.images import ImageGenerator

log = logging.getLogger(__name__)


class Previews(Evaluation):
    """Samples the same `count` seeds each time, and writes them to `previews/` and every logger that takes images.

    Args:
        count: The number of previews.
        batch_size: How many are sampled at once.
        every: The steps between previews; by default `eval_every`.
        also_at: One more step with previews, for an early look.
        at_start: Also draws them before the first step, which shows a pretrained model as it was.
    """

    def __init__(
        self,
        count: PositiveInt = 16,
        batch_size: PositiveInt = 16,
        every: NonNegativeInt | None = None,
        also_at: PositiveInt | None = None,
        at_start: bool = False,
    ) -> None:
        super().__init__(every)
        self.count, self.batch_size, self.also_at, self.at_start = count, batch_size, also_at, at_start

    def is_due(self) -> bool:
        return super().is_due() or self.step == self.also_at

    def prepare(self) -> None:
        self.module.check_sampling()

    def names(self) -> Sequence[str]:
        return [f"val/{name}" for name in self.module.preview_scores] if self.module.run.data.splits[1] else ()

    def _yielding_to_signals(self) -> AbstractContextManager[Any]:
        """Makes a stop signal end the previews before the network's next pass, if the ranks make theirs together."""
        if self.trainer.world_size > 1 and not isinstance(self.module, ImageGenerator):
            return nullcontext()
        # First among the hooks, so that FSDP has not yet gathered any weights.
        return self.module.model.register_forward_pre_hook(lambda *_: abandon_if_stopping(self.trainer), prepend=True)

    def evaluate(self, previews: Path) -> dict[str, float]:
        try:
            with best_weights(self.trainer), self._yielding_to_signals():
                results = self.module.preview(self.count, self.batch_size)
        except DataError as error:
            if not getattr(self.module.run.data, "skip_unreadable", False):
                raise
            log.warning("There are no previews at step %s. %s", self.step, error)
            return {}
        pictures = {name: result for name, result in results.items() if isinstance(result, Tensor)}
        if self.trainer.is_global_zero:
            for name, picture in pictures.items():
                path = previews / f"{name}-{self.step:08d}.png"
                save_png(picture, path)
                for logger in self.trainer.loggers:
                    if isinstance(logger, TensorBoardLogger):
                        logger.experiment.add_image(f"previews/{name}", picture, self.step)
                    elif hasattr(logger, "log_image"):
                        logger.log_image(f"previews/{name}", [str(path)], step=self.step)
        return {f"val/{name}": result for name, result in results.items() if not isinstance(result, Tensor)}
