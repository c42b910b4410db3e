"""Scoring a fine-tuned model's samples against its few real images, by cosine similarity in a feature space."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Fresh samples of the real distribution would count as copies 5% of the time. This leaves room for chance.
MOST_COPIES = 0.15
LEAST_HELD_OUT = 5  # below which likeness is measured against the training images too

_NEARER_THAN = 0.95
_TWINS = 0.97  # Two real images that are this similar are one, and say nothing of how near a new one may come.


class Scores(NamedTuple):
    likeness: float  # the mean similarity of the samples to real images
    copying: float  # the share of samples that are nearer to a training image than 95% of real images are
    variety: float | None  # the mean distance between a prompt's seeds, relative to the base's
    drift: float  # the mean distance from the base's samples at the same seeds


class Samples(NamedTuple):
    """Features, as (seeds, width) for each prompt."""

    subject: Sequence[Tensor]  # of the prompts that ask for what was trained
    others: Sequence[Tensor]  # of the prompts that should not have changed


def similarity(first: Tensor, second: Tensor) -> Tensor:
    return functional.normalize(first, dim=1) @ functional.normalize(second, dim=1).T


class RealImages:
    """The features of a run's training and held-out images."""

    def __init__(self, train: Tensor, held_out: Tensor) -> None:
        self.train, everything = train, torch.cat([train, held_out])
        self.uses_held_out = len(held_out) >= LEAST_HELD_OUT
        self.targets = held_out if self.uses_held_out else everything
        # A small set holds out too few images for a percentile, so each training image stands in as one for the others.
        between = similarity(everything, train)
        nearest = between.masked_fill(between > _TWINS, -1).amax(1)
        nearest = nearest[nearest > -1]
        self.copy_threshold = float(nearest.quantile(_NEARER_THAN)) if len(nearest) else _TWINS

    def score(self, samples: Samples, base: Samples) -> Scores:
        subject, spread = torch.cat(list(samples.subject)), _spread(base.subject)
        copies = similarity(subject, self.train).amax(1) > self.copy_threshold
        same_seeds = functional.cosine_similarity(torch.cat(list(samples.others)), torch.cat(list(base.others)))
        return Scores(
            likeness=float(similarity(subject, self.targets).mean()),
            copying=float(copies.float().mean()),
            variety=_spread(samples.subject) / spread if spread else None,
            drift=max(0.0, float(1 - same_seeds.mean())),
        )

    def typicality(self) -> Tensor:
        """Returns each training image's mean similarity to the others."""
        return (similarity(self.train, self.train).sum(1) - 1) / max(1, len(self.train) - 1)


def _spread(prompts: Sequence[Tensor]) -> float:
    """Returns the mean distance between two seeds of one prompt, or 0 if no prompt has two."""
    own = [(1 - similarity(one, one)).sum() / (len(one) * (len(one) - 1)) for one in prompts if len(one) > 1]
    return float(torch.stack(own).mean()) if own else 0.0


def recommend(scores: Sequence[Scores], base: Scores) -> tuple[int | None, str]:
    """Returns the row of the highest likeness among those that do not copy, and the reason in words."""
    rows = range(len(scores))
    if max(one.likeness for one in scores) <= base.likeness:
        return None, "No checkpoint is more like the images than the base is. Train longer, or check the prompts."
    learnt = [row for row in rows if scores[row].likeness > base.likeness]
    if not (original := [row for row in learnt if scores[row].copying <= MOST_COPIES]):
        best = min(learnt, key=lambda row: scores[row].copying)
        return best, (
            f"Every checkpoint that has learnt the images also copies them, and this one least, in "
            f"{scores[best].copying:.0%} of its samples. An earlier one, or more images, may be better."
        )
    best, highest = (max(among, key=lambda row: scores[row].likeness) for among in (original, rows))
    likeness = f"{scores[best].likeness:.2f}, against the base's {base.likeness:.2f}"
    if best == highest:
        return best, f"It has the highest likeness ({likeness}), and {scores[best].copying:.0%} of its samples copy."
    return best, (
        f"It has the highest likeness ({likeness}) of those that do not copy. Another reaches "
        f"{scores[highest].likeness:.2f}, but {scores[highest].copying:.0%} of its samples copy a training image."
    )
