"""A set of pictures reduced to what the distances need, and the distances themselves (through torchmetrics)."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from lightning_diffusion.artifacts.checkpoints import check_version
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.files.cache import Arrays

FORMAT_VERSION = 1

_KEPT_FEATURES = 10_000


@dataclass
class Statistics:
    """float64 mean and unbiased covariance. ADM's files have only these; ours add features for the kernel distance."""

    mu: Tensor
    sigma: Tensor
    features: Tensor | None = None
    count: int | None = None
    extractor: str | None = None
    resolution: int | None = None

    @classmethod
    def of(cls, batches: Iterable[Tensor], extractor: str | None = None) -> "Statistics":
        count, kept = 0, []
        total = products = torch.zeros((), dtype=torch.float64)
        for features in batches:
            if count < _KEPT_FEATURES:
                kept.append(features[: _KEPT_FEATURES - count])
            wide = features.double()
            count, total, products = count + len(wide), total + wide.sum(0), products + wide.T @ wide
        if count < 2:
            raise UserError(f"A distance needs at least 2 images on each side, and one side has {count}.")
        mu = total / count
        return cls(mu, (products - count * mu.outer(mu)) / (count - 1), torch.cat(kept), count, extractor)

    def to_arrays(self) -> Arrays:
        values = {"format_version": FORMAT_VERSION, **vars(self)}
        return {
            name: np.array(value.numpy() if isinstance(value, Tensor) else value)
            for name, value in values.items()
            if value is not None
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Statistics":
        mu, sigma = (torch.from_numpy(arrays[name].astype(np.float64)) for name in ("mu", "sigma"))
        if "features" not in arrays:
            return cls(mu, sigma)
        facts = {name: arrays[name].item() for name in ("count", "extractor", "resolution") if name in arrays}
        return cls(mu, sigma, torch.from_numpy(arrays["features"]), **facts)

    def save(self, path: Path) -> None:
        with atomic_file(path) as file:
            np.savez(file, allow_pickle=False, **self.to_arrays())

    @classmethod
    def load(cls, path: Path) -> "Statistics":
        try:
            with path.open("rb") as file:
                archive = np.load(file, allow_pickle=False)
                names = ["mu", "sigma"]  # ADM's files also hold gigabytes of pictures, which stay unread.
                if "format_version" in archive:
                    check_version(path, int(archive["format_version"]), FORMAT_VERSION)
                    names = list(archive)
                statistics = cls.from_arrays({name: archive[name] for name in names})
        except (OSError, ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is not an .npz file with `mu` and `sigma`.") from error
        if statistics.mu.ndim != 1 or statistics.sigma.shape != (len(statistics.mu),) * 2:
            raise UserError(f"In {path}, `mu` must be a vector and `sigma` a square matrix of the same width.")
        return statistics


class _Precomputed(nn.Identity):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


def frechet_distance(real: Statistics, generated: Statistics) -> float:
    """‖μ − μ_r‖² + tr(Σ + Σ_r − 2(Σ·Σ_r)^½)"""
    metric = FrechetInceptionDistance(_Precomputed(len(real.mu)), sync_on_compute=False)
    for side, statistics in (("real", real), ("fake", generated)):
        # The metric works from sums. Two points at the mean, with Σ added to their products, give exactly (μ, Σ).
        metric.update(statistics.mu.expand(2, -1), real=side == "real")
        getattr(metric, f"{side}_features_cov_sum").add_(statistics.sigma)
    return float(metric.compute())


def kernel_distance(real: Tensor, generated: Tensor) -> tuple[float, float]:
    """The mean and deviation of the unbiased cubic-kernel MMD² over 100 fixed subsets of up to 1,000 features."""
    size = min(1000, len(real), len(generated))
    metric = KernelInceptionDistance(_Precomputed(real.shape[1]), subsets=100, subset_size=size, sync_on_compute=False)
    metric.update(real.double(), real=True)
    metric.update(generated.double(), real=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        mean, deviation = metric.compute()
    return float(mean), float(deviation)
