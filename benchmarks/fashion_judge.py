"""Scores for Fashion-MNIST models, from a small classifier of the real pictures and from DINOv2."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_diffusion.cache.hashing import Arrays, cached, digest
from lightning_diffusion.data.labelled.idx import open_idx
from lightning_diffusion.data.labelled.source import Source
from lightning_diffusion.metrics.features import DINOv2
from lightning_diffusion.metrics.formulas import frechet_distance, precision_and_recall
from lightning_diffusion.metrics.statistics import Statistics

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_REFERENCE = 2000


@dataclass(frozen=True)
class Score:
    distance: float  # Fréchet, from the test set, in the classifier's last hidden layer
    accuracy: float
    recall: float  # of the first 2,000 test images, in that layer


def _classifier() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def _tensors(split: Source) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(split.read_many(list(range(len(split))))), torch.from_numpy(split.labels)


def _fit(pixels: Tensor, labels: Tensor) -> Arrays:
    torch.manual_seed(0)
    network = _classifier()
    batches = [batch for _ in range(3) for batch in torch.randperm(len(labels)).split(128)]
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(pixels[batch] / 127.5 - 1), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return {name: weight.numpy() for name, weight in network.state_dict().items()}


class Judge:
    def __init__(self, root: Path = DEBIAN_FOLDER) -> None:
        dataset = open_idx(root, None)
        self.train, self.test = _tensors(dataset.train), _tensors(dataset.val or dataset.train)
        weights = cached("fashion-judge-1", dataset.train.fingerprint, lambda: _fit(*self.train))
        self.network = _classifier().requires_grad_(False)
        self.network.load_state_dict({name: torch.from_numpy(weight) for name, weight in weights.items()})
        self.real = Statistics.of([self._features(self.test[0])])

    def _features(self, pixels: Tensor) -> Tensor:
        return torch.cat([self.network[:-1](part / 127.5 - 1) for part in pixels.split(500)])

    def score(self, pixels: Tensor, labels: Tensor) -> Score:
        features = self._features(pixels)
        accuracy = (self.network[-1](features).argmax(1) == labels).float().mean()
        _, recall = precision_and_recall(self._features(self.test[0][:_REFERENCE]), features)
        return Score(frechet_distance(self.real, Statistics.of([features])), float(accuracy), recall)

    def dinov2_scores(self, pixels: Tensor) -> dict[str, float]:
        """The distance and recall in DINOv2-small's features at 112 px, against the first 2,000 test images."""
        dinov2, reference = DINOv2("facebook/dinov2-small", 112), self.test[0][:_REFERENCE]

        def features(images: Tensor) -> Tensor:
            return torch.cat([dinov2(part) for part in images.split(20)])

        key = digest(dinov2.identity, reference.numpy())
        real = torch.from_numpy(cached("fashion-dinov2-1", key, lambda: {"real": features(reference).numpy()})["real"])
        generated = features(pixels)
        distance = frechet_distance(Statistics.of([real]), Statistics.of([generated]))
        return {"fd_dinov2": distance, "recall_dinov2": precision_and_recall(real, generated)[1]}
