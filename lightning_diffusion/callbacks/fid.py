"""Scoring samples during training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from lightning_diffusion.callbacks.base import Evaluation
from lightning_diffusion.callbacks.ema import best_weights
from lightning_diffusion.callbacks.preemption import abandon_if_stopping
from lightning_diffusion.config.seeds import Seeds, parse_seeds
from lightning_diffusion.config.verbs import Scoring
from lightning_diffusion.errors import UserError
from lightning_diffusion.metrics.scorer import Scorer
from lightning_diffusion.sampling.images import ImageGenerator


class FID(Evaluation):
    """Logs `val/fid` and `val/kid`, or with DINOv2 features `val/fd_dinov2` and `val/kd_dinov2`.

    It also takes `evaluate`'s keys `features`, `inception_weights`, `dinov2_model`, `dinov2_size`, `max_reference`
    and `metrics`.

    Args:
        every: The steps between scores; 0 turns them off, and null follows `eval_every`.
        seeds: The seeds of the scored samples.
        reference: A dataset or a file of statistics; by default the training data.
        batch_size: How many images are sampled at once.
    """

    def __init__(
        self,
        every: NonNegativeInt | None = None,
        seeds: Seeds = "0-499",
        reference: Path | None = None,
        batch_size: PositiveInt = 64,
        **scoring: Any,
    ) -> None:
        super().__init__(every)
        self.seeds = parse_seeds(seeds, "callbacks.fid.seeds")
        if len(self.seeds) < 2:
            raise UserError("callbacks.fid.seeds must name at least 2 seeds.")
        self.reference, self.batch_size = reference, batch_size
        self.scoring = Scoring.parse(scoring, "callbacks.fid.")

    def prepare(self) -> None:
        module = self.module
        if not isinstance(module, ImageGenerator):
            raise UserError("This recipe does not make pictures, so set callbacks.fid.every=0.")
        module.check_sampling()
        reference = self.reference or module.run.data.reference(module.hparams.get("autoencoder"))
        self.scorer = Scorer(self.scoring, reference, module.picture_side(), module.device, self.batch_size)

    def names(self) -> Sequence[str]:
        return [f"val/{name}" for name in (*self.scorer.extractor.score_names, *self.scorer.metrics)]

    def evaluate(self, previews: Path) -> dict[str, float]:
        def draw(seeds: Sequence[int]) -> Tensor:
            abandon_if_stopping(self.trainer)
            return cast(ImageGenerator, self.module).pictures(seeds)

        with best_weights(self.trainer):
            scores = self.scorer.score(draw, self.seeds)
        return {f"val/{name}": value for name, value in scores.items()}
