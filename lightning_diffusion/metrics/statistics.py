"""The feature statistics of a set of images, from which the metrics are computed."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_diffusion.cache.hashing import Arrays
from lightning_diffusion.checkpoint.format import check_version
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_file

FORMAT_VERSION = 1

KEPT_FEATURES = 10_000


@dataclass
class Statistics:
    """The float64 mean and unbiased covariance of a set's features. `spatial` holds those of sFID's features.

    ADM's files have only these. This package's files add `features`, for the kernel distance, precision and recall.
    """

    mu: Tensor
    sigma: Tensor
    features: Tensor | None = None
    count: int | None = None
    extractor: str | None = None
    resolution: int | None = None
    spatial: "Statistics | None" = None

    @classmethod
    def of(
        cls,
        batches: Iterable[Tensor],
        extractor: str | None = None,
        width: int | None = None,
        keep: int = KEPT_FEATURES,
    ) -> "Statistics":
        """Computes the statistics of feature batches, and keeps `keep` rows. Columns past `width` are spatial."""
        pooled, spatial, kept = _Sums(), _Sums(), []
        for features in batches:
            if pooled.count < keep:
                kept.append(features[: keep - pooled.count, :width].clone())
            pooled.add(features[:, :width])
            if width and features.shape[1] > width:
                spatial.add(features[:, width:])
        if pooled.count < 2:
            raise UserError(f"A distance needs at least 2 images on each side, and one side has {pooled.count}.")
        local = cls(*spatial.moments()) if spatial.count else None
        return cls(*pooled.moments(), torch.cat(kept), pooled.count, extractor, spatial=local)

    def to_arrays(self) -> Arrays:
        values = {"format_version": FORMAT_VERSION, **vars(self)}
        if spatial := values.pop("spatial"):
            values.update(mu_s=spatial.mu, sigma_s=spatial.sigma)
        return {
            name: np.array(value.numpy() if isinstance(value, Tensor) else value)
            for name, value in values.items()
            if value is not None
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Statistics":
        def moments(ending: str) -> list[Any]:
            return [torch.from_numpy(arrays[name + ending].astype(np.float64)) for name in ("mu", "sigma")]

        facts: dict[str, Any] = {
            key: arrays[key].item() for key in ("count", "extractor", "resolution") if key in arrays
        }
        if "features" in arrays:
            facts["features"] = torch.from_numpy(arrays["features"])
        if "mu_s" in arrays:
            facts["spatial"] = cls(*moments("_s"))
        return cls(*moments(""), **facts)

    def save(self, path: Path) -> None:
        with atomic_file(path) as file:
            np.savez(file, allow_pickle=False, **self.to_arrays())

    @classmethod
    def load(cls, path: Path) -> "Statistics":
        try:
            with path.open("rb") as file:
                archive = np.load(file, allow_pickle=False)
                # ADM's files also hold gigabytes of images, which stay unread here.
                names = ["mu", "sigma", *(["mu_s", "sigma_s"] if "mu_s" in archive else [])]
                if "format_version" in archive:
                    check_version(path, int(archive["format_version"]), FORMAT_VERSION)
                    names = list(archive)
                statistics = cls.from_arrays({name: archive[name] for name in names})
        except (OSError, ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is not an .npz file with `mu` and `sigma`.") from error
        for part in filter(None, (statistics, statistics.spatial)):
            if part.mu.ndim != 1 or part.sigma.shape != (len(part.mu),) * 2:
                raise UserError(f"In {path}, `mu` must be a vector and `sigma` a square matrix of the same width.")
        return statistics


class _Sums:
    def __init__(self) -> None:
        self.count = 0
        self.total = self.products = torch.zeros((), dtype=torch.float64)

    def add(self, features: Tensor) -> None:
        wide = features.double()
        self.count += len(wide)
        self.total, self.products = self.total + wide.sum(0), self.products + wide.T @ wide

    def moments(self) -> tuple[Tensor, Tensor]:
        mu = self.total / self.count
        return mu, (self.products - self.count * mu.outer(mu)) / (self.count - 1)
