"""Images without labels, at the size of a pretrained DDPM."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from lightning_diffusion.config.build import Side
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.data.labelled.source import ArraySource, LabelledDataset
from lightning_diffusion.data.stream import Examples
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.ddpm_finetune.base import PixelPipeline
from lightning_diffusion.training.labelled_data import LabelledData


class DDPMFinetuneData(LabelledData):
    """Reads images in any of the layouts of docs/data.md, and ignores their classes.

    Args:
        root: A folder or an archive; by default scikit-learn's digits.
        batch_size: The examples on each device. The default shrinks to fit a small dataset.
        num_workers: The data loader's processes. Their number does not affect the results.
        resolution: The images' side in pixels; by default the model's.
        flip: Flips each image horizontally with probability ½.
        val_size: How much to hold out if the data has no validation split: a fraction if below 1, else a count.
        val_max: The most validation examples taken by a fraction, or from an existing split.
        skip_unreadable: Lists unreadable images and trains without them.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        batch_size: PositiveInt = 32,
        num_workers: NonNegativeInt = 0,
        resolution: Side | None = None,
        flip: bool = False,
        val_size: NonNegativeFloat = 0.05,
        val_max: PositiveInt = 256,
        skip_unreadable: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(root, batch_size, num_workers, seed)
        self.resolution, self.flip, self.skip_unreadable = resolution, flip, skip_unreadable
        self.val_size, self.val_max = val_size, val_max
        self._is_assumed = False

    @cached_property
    def dataset(self) -> LabelledDataset:
        if self._is_assumed:
            blank = np.zeros((2, 3, self.resolution or 32, self.resolution or 32), np.uint8)
            source = ArraySource(blank, np.zeros(2), "assumed")
            return LabelledDataset("assumed", source, source)
        options: dict[str, Any] = {"skip_unreadable": self.skip_unreadable, "history": self.history}
        if (
            self.resolution is None and self.trainer
        ):  # Under a user's own Trainer, nothing has told it the model's size.
            self.resolution = cast(Any, self.trainer.lightning_module).hparams.resolution
        dataset = open_dataset(self.root, self.resolution, conditional=False, **options)
        if dataset.latent_space:
            raise UserError(f"data.root={self.root} holds latents, and this model draws pixels. Give the images.")
        return dataset

    def assume(self) -> None:  # type: ignore[override]
        self._is_assumed = True

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        self.resolution = self.resolution or PixelPipeline(configured["pretrained"]).side
        return {**configured, "resolution": self.resolution}

    def open(self) -> tuple[Examples, Examples | None]:
        return self.labelled_splits()

    def summary(self) -> str:
        train, val = self.splits
        found = f"{len(train.indices):,} training and {len(val.indices) if val else 0:,} validation examples"
        if self.root is None:
            return f"Using the built-in digits ({found}). Add data.root=<folder> to train on your own images."
        return f"Using {self.root} ({self.dataset.layout}): {found} of {self.dataset.train.shape[-1]} px."

    def reference(self, autoencoder: str | None) -> LabelledDataset:
        return self.dataset
