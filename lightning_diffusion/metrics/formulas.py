"""Computing the metrics from features and their statistics, with torchmetrics and torch-fidelity."""

from statistics import fmean

import torch
from torch import Tensor, nn
from torch_fidelity.metric_isc import KEY_METRIC_ISC_MEAN, isc_features_to_metric
from torch_fidelity.metric_prc import calculate_precision_recall_part
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from lightning_diffusion.metrics.statistics import Statistics

NEIGHBOURS = 3

_SCORE_SPLIT = 5000


class _Precomputed(nn.Identity):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


def frechet_distance(real: Statistics, generated: Statistics) -> float:
    """Returns the Fréchet distance ‖μ − μ_r‖² + tr(Σ + Σ_r − 2(Σ·Σ_r)^½)."""
    metric = FrechetInceptionDistance(_Precomputed(len(real.mu)), sync_on_compute=False)
    for side, statistics in (("real", real), ("fake", generated)):
        # The metric works from sums. Two points at the mean, with Σ added to their products, give exactly (μ, Σ).
        metric.update(statistics.mu.expand(2, -1), real=side == "real")
        getattr(metric, f"{side}_features_cov_sum").add_(statistics.sigma)
    return float(metric.compute())


def kernel_distance(real: Tensor, generated: Tensor) -> tuple[float, float]:
    """Returns the mean and standard deviation of the unbiased cubic-kernel MMD², as in KID.

    They are taken over 100 fixed subsets of up to 1,000 samples.
    """
    size = min(1000, len(real), len(generated))
    metric = KernelInceptionDistance(_Precomputed(real.shape[1]), subsets=100, subset_size=size, sync_on_compute=False)
    metric.update(real.double(), real=True)
    metric.update(generated.double(), real=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        mean, deviation = metric.compute()
    return float(mean), float(deviation)


def inception_score(logits: Tensor) -> float:
    """Returns exp E[KL(p(y|x) ‖ p(y))] (Salimans et al., 2016), averaged over consecutive splits of 5,000 samples."""
    parts = logits.split(_SCORE_SPLIT)
    return fmean(isc_features_to_metric(part, splits=1, shuffle=False)[KEY_METRIC_ISC_MEAN] for part in parts)


def precision_and_recall(real: Tensor, generated: Tensor) -> tuple[float, float]:
    """Returns the fraction of each set that lies within a ball of the other set (Kynkäänniemi et al., 2019).

    The ball around each point reaches its third-nearest neighbour.
    """
    return calculate_precision_recall_part(generated.float(), real.float(), NEIGHBOURS, batch_size=2000)
