"""Scoring images against a reference, for both the FID callback and the `evaluate` command."""

import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_diffusion.cache.hashing import digest, read_cached, write_cached
from lightning_diffusion.config.build import build
from lightning_diffusion.config.verbs import Scoring
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.errors import UserError
from lightning_diffusion.metrics import formulas
from lightning_diffusion.metrics.features import DINOv2, Extractor, Inception, InceptionUnavailableError
from lightning_diffusion.metrics.statistics import KEPT_FEATURES, Statistics
from lightning_diffusion.models.contents import file_hash
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.frozen import frozen_in_bf16
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.hardware import without_tf32
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.sampling.npz_batches import SampleBatch, array_names

log = logging.getLogger(__name__)

# A function that returns the uint8 images for a batch of seeds or indices.
Draw = Callable[[Sequence[int]], Tensor]

RECONSTRUCTIONS = "reconstructions"  # the kind of a reference that holds latents
_CACHE = "statistics-2"
_DATASET_FILES = (".zip", ".parquet", ".gz", ".tgz")


class Scorer:
    """Computes the Fréchet and kernel distances to `reference`: an .npz file, a dataset's folder, or an open dataset.

    `complete` adds ADM's other metrics: sFID, Inception Score, precision and recall. Every rank must build and call it.
    """

    def __init__(
        self,
        scoring: Scoring,
        reference: Path | LabelledDataset,
        side: int,
        device: torch.device,
        batch_size: int,
        skip_unreadable: bool = False,
        complete: bool = False,
    ) -> None:
        self.scoring, self.device, self.batch_size, self.complete = scoring, device, batch_size, complete
        self.reference_kind, self.reference_total = "statistics", 0
        self._real: tuple[Draw, Sequence[int]] | None = None  # the reference's images, if it has any
        self.metrics = {name: build(one, Metric, f"metrics.{name}") for name, one in (scoring.metrics or {}).items()}
        if isinstance(reference, Path) and reference.is_file() and reference.suffix.lower() not in _DATASET_FILES:
            self.reference = self._file_statistics(reference)
            self.reference_hash = file_hash(reference)[:24]
            if self.reference.resolution not in (None, side):
                raise UserError(
                    f"reference={reference} is of {self.reference.resolution} px pictures, and these have {side} px. "
                    "Give a reference of that size, or a folder of pictures."
                )
        else:
            if isinstance(reference, Path):
                reference = open_dataset(
                    reference, side, conditional=False, skip_unreadable=skip_unreadable, key="reference"
                )
            self.extractor = self._extractor(scoring.features)
            self.reference_kind = RECONSTRUCTIONS if reference.latent_space else "images"
            self.reference = replace(self._dataset_statistics(reference), resolution=side)
            self.reference_hash = digest(reference.train.fingerprint)
            self.reference_total = len(reference.train)
        if not self._real and (needy := [name for name, metric in self.metrics.items() if _takes_real(metric)]):
            raise UserError(f"metrics.{needy[0]} needs real images, and reference={reference} has only statistics.")

    def score(self, draw: Draw, items: Sequence[int]) -> dict[str, float]:
        own: dict[str, float] = {}
        if self.metrics:
            generated = self._statistics_with_metrics(draw, items, own)
        else:
            generated = self._statistics(draw, items, "Scoring", keep=len(items))
        (frechet, kernel), real = self.extractor.score_names, self.reference.features
        features = cast(Tensor, generated.features)
        with torch.autocast("cpu", enabled=False):
            scores = {frechet: formulas.frechet_distance(self.reference, generated)}
            if real is not None:
                scores[kernel], scores[f"{kernel}_std"] = formulas.kernel_distance(real, _subsample(features))
            return {**scores, **(self._other_scores(generated, features) if self.complete else {}), **own}

    def _statistics_with_metrics(self, draw: Draw, items: Sequence[int], scores: dict[str, float]) -> Statistics:
        """Also puts the user's metrics into `scores`. Each rank shows them every image, so they need not be synced."""
        metrics = [metric.to(self.device) for metric in self.metrics.values()]
        for metric in metrics:
            metric.reset()
            metric.distributed_available_fn = lambda: False

        def shown(images: Iterator[Tensor], real: bool) -> Iterator[Tensor]:
            for pixels in (one.to(self.device).expand(-1, 3, -1, -1) for one in images):
                with torch.autocast(self.device.type, enabled=False):
                    for metric in metrics:
                        if _takes_real(metric):
                            metric.update(pixels, real=real)
                        elif not real:
                            metric.update(pixels)
                yield pixels

        if self._real and any(map(_takes_real, metrics)):
            deque(shown(ranks.map_batches(*self._real, self.batch_size), real=True), maxlen=0)
        batches = shown(ranks.map_batches(draw, items, self.batch_size), real=False)
        features = (self.extractor.with_spatial(pixels).cpu() for pixels in batches)
        statistics = Statistics.of(features, self.extractor.identity, self.extractor.width, len(items))
        for name, metric in self.metrics.items():
            result = metric.compute()  # Some give a mean with its deviation.
            scores[name] = float(result[0] if isinstance(result, tuple) else result)
        return statistics

    def _other_scores(self, generated: Statistics, features: Tensor) -> dict[str, float]:
        reference, scores = self.reference, {}
        if reference.spatial and generated.spatial:
            scores["sfid"] = formulas.frechet_distance(reference.spatial, generated.spatial)
        elif generated.spatial:
            log.info("There is no sFID, because the reference has no mu_s and sigma_s.")
        if (logits := self.extractor.logits(features)) is not None:
            scores["inception_score"] = formulas.inception_score(logits)
        if reference.features is not None and min(len(reference.features), len(features)) > formulas.NEIGHBOURS:
            with torch.autocast(self.device.type, enabled=False), without_tf32():
                pair = formulas.precision_and_recall(reference.features.to(self.device), features.to(self.device))
            scores.update(zip(self.extractor.coverage_names, pair, strict=True))
        else:
            log.info("Precision and recall need the features of more than %s images a side.", formulas.NEIGHBOURS)
        return scores

    def _file_statistics(self, path: Path) -> Statistics:
        """Returns the reference statistics of an .npz file, and sets the feature extractor to match.

        ADM's reference batches hold a whole dataset's moments, and 10,000 of its images for the other metrics.
        """
        names = array_names(path)
        if "arr_0" in names and ("mu" not in names or self.scoring.features == "dinov2"):
            self.extractor = self._extractor(self.scoring.features)
            return self._batch_statistics(SampleBatch(path))
        statistics = Statistics.load(path)
        self.extractor = self._extractor_for(statistics, path)
        if "arr_0" not in names or not self.complete:
            return statistics
        try:
            batch = SampleBatch(path)
        except UserError as error:
            log.warning("%s Only its statistics are used.", error)
            return statistics
        features, extractor = self._batch_statistics(batch).features, self.extractor.identity
        return replace(statistics, features=features, extractor=extractor, resolution=batch.side)

    def _batch_statistics(self, batch: SampleBatch) -> Statistics:
        self.reference_kind = "images"
        indices = sorted(shuffled(0, "reference", len(batch))[: self.scoring.max_reference].tolist())
        return replace(
            self._cached_statistics(batch.read, indices, batch.stamp, keep=len(indices)), resolution=batch.side
        )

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

        def draw(batch: Sequence[int]) -> Tensor:
            records = torch.from_numpy(source.read_many(batch)).to(self.device)
            return autoencoder.decode(records.chunk(2, dim=1)[0]) if autoencoder else records

        return self._cached_statistics(draw, indices, source.stamp, autoencoder and autoencoder.weights_hash())

    def _cached_statistics(
        self, draw: Draw, indices: Sequence[int], *origin: object, keep: int = KEPT_FEATURES
    ) -> Statistics:
        self._real = draw, indices
        key = digest(*origin, len(indices), self.extractor.identity)
        # The ranks compute the statistics together, so the cache is used only if every rank has the entry.
        arrays = read_cached(_CACHE, key)
        if not ranks.highest(arrays is None) and arrays:
            return Statistics.from_arrays(arrays)
        with frozen_in_bf16(False):  # These statistics are cached, for runs on any device.
            statistics = self._statistics(draw, indices, "Reference features", keep)
        statistics.features = _subsample(cast(Tensor, statistics.features))
        if ranks.rank() == 0:
            write_cached(_CACHE, key, statistics.to_arrays())
        return statistics

    def _statistics(self, draw: Draw, items: Sequence[int], title: str, keep: int) -> Statistics:
        def features(batch: Sequence[int]) -> Tensor:
            return self.extractor.with_spatial(draw(batch).to(self.device))

        def batches() -> Iterator[Tensor]:
            with progress_bar(title, len(items), leave=False) as bar:
                for batch in ranks.map_batches(features, items, self.batch_size):
                    yield batch
                    bar.update(len(batch))

        return Statistics.of(batches(), self.extractor.identity, self.extractor.width, keep)


def _takes_real(metric: Metric) -> bool:
    return "real" in inspect.signature(metric.update).parameters


def _subsample(features: Tensor) -> Tensor:
    """Returns up to `KEPT_FEATURES` rows, chosen at random because a sample batch may be sorted by class."""
    if len(features) <= KEPT_FEATURES:
        return features
    return features[shuffled(0, "features", len(features))[:KEPT_FEATURES]]
