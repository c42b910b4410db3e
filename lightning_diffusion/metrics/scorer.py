"""Scoring pictures against a reference, for the FID callback and the `evaluate` verb alike."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.cache import digest, read_cached, write_cached
from lightning_diffusion.metrics.features import DINOv2, Extractor, Inception, InceptionUnavailableError
from lightning_diffusion.metrics.statistics import Statistics, frechet_distance, kernel_distance
from lightning_diffusion.models.autoencoder import Autoencoder
from lightning_diffusion.models.frozen import frozen_in_bf16
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar

log = logging.getLogger(__name__)

# uint8 pictures for some seeds or indices.
Draw = Callable[[Sequence[int]], Tensor]

_CACHE = "statistics-1"


@dataclass(frozen=True, kw_only=True)
class Scoring:
    features: Literal["auto", "inception", "dinov2"] = "auto"
    inception_weights: Path | None = None
    dinov2_model: str = "facebook/dinov2-small"
    dinov2_size: PositiveInt = 224
    max_reference: Annotated[int, Field(ge=2)] | None = 50_000


class Scorer:
    """Every rank must build and call it. `reference` is statistics, a dataset's folder, or an open dataset."""

    def __init__(
        self,
        scoring: Scoring,
        reference: Path | LabelledDataset,
        side: int,
        device: torch.device,
        batch_size: int,
        skip_unreadable: bool = False,
    ) -> None:
        self.scoring, self.device, self.batch_size = scoring, device, batch_size
        if isinstance(reference, Path) and reference.is_file():
            self.reference = Statistics.load(reference)
            self.extractor = self._extractor_for(self.reference, reference)
            if self.reference.resolution not in (None, side):
                log.warning("%s is of %s px pictures, and these have %s.", reference, self.reference.resolution, side)
        else:
            if isinstance(reference, Path):
                reference = open_dataset(
                    reference, side, conditional=False, skip_unreadable=skip_unreadable, key="reference"
                )
            self.extractor = self._extractor(scoring.features)
            self.reference = replace(self._dataset_statistics(reference), resolution=side)

    def score(self, draw: Draw, items: Sequence[int]) -> dict[str, float]:
        generated = self._statistics(draw, items, "Scoring")
        frechet, kernel = self.extractor.score_names
        with torch.autocast("cpu", enabled=False):
            scores = {frechet: frechet_distance(self.reference, generated)}
            if self.reference.features is not None and generated.features is not None:
                scores[kernel], scores[f"{kernel}_std"] = kernel_distance(self.reference.features, generated.features)
        return scores

    def _extractor(self, name: str) -> Extractor:
        if name != "dinov2":
            try:
                return Inception(self.scoring.inception_weights)
            except InceptionUnavailableError as error:
                if name == "inception":
                    raise
                log.warning("%s\nUsing DINOv2 features: the scores are fd_dinov2 and kd_dinov2, not FID.", error)
        return DINOv2(self.scoring.dinov2_model, self.scoring.dinov2_size)

    def _extractor_for(self, statistics: Statistics, path: Path) -> Extractor:
        made_with = statistics.extractor or "inception"
        name = made_with.split()[0] if self.scoring.features == "auto" else self.scoring.features
        extractor = self._extractor(name)
        if len(statistics.mu) != extractor.width or statistics.extractor not in (None, extractor.identity):
            theirs = statistics.extractor or f"width {len(statistics.mu)}"
            raise UserError(
                f"reference={path} was made with other features ({theirs}) than these ({extractor.identity}, "
                f"width {extractor.width}). Use the same features, or give the reference as images."
            )
        return extractor

    def _dataset_statistics(self, dataset: LabelledDataset) -> Statistics:
        source, space = dataset.train, dataset.latent_space
        indices = shuffled(0, "reference", len(source))[: self.scoring.max_reference].tolist()
        autoencoder = space and Autoencoder(space.autoencoder)
        if autoencoder:
            log.info("The reference holds latents, so it is compared as the autoencoder reconstructs it.")
        key = digest(source.stamp, len(indices), self.extractor.identity, autoencoder and autoencoder.name)
        # All ranks compute unless all have it, because computing is shared work.
        arrays = read_cached(_CACHE, key)
        if not ranks.highest(arrays is None) and arrays:
            return Statistics.from_arrays(arrays)

        def draw(batch: Sequence[int]) -> Tensor:
            records = torch.from_numpy(source.read_many(batch)).to(self.device)
            return autoencoder.decode(records.chunk(2, dim=1)[0]) if autoencoder else records

        with frozen_in_bf16(False):  # These statistics are cached, for runs on any device.
            statistics = self._statistics(draw, indices, "Reference features")
        if ranks.rank() == 0:
            write_cached(_CACHE, key, statistics.to_arrays())
        return statistics

    def _statistics(self, draw: Draw, items: Sequence[int], title: str) -> Statistics:
        def features(batch: Sequence[int]) -> Tensor:
            return self.extractor(draw(batch).to(self.device))

        def batches() -> Iterator[Tensor]:
            with progress_bar(title, len(items), leave=False) as bar:
                for batch in ranks.map_batches(features, items, self.batch_size):
                    yield batch
                    bar.update(len(batch))

        return Statistics.of(batches(), self.extractor.identity)
