"""The interface that all layouts of labelled images or latents share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.splitting import hashes_of_arrays
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.models.encoders.autoencoder import LatentSpace


class Source(ABC):
    """One split of a dataset. Records are uint8 images, or float32 VAE moments (means, then log-variances)."""

    labels: np.ndarray  # int64; −1 where there are no classes
    shape: tuple[int, ...]  # of one record
    # True when the second half repeats the first, mirrored.
    mirrored = False

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int) -> np.ndarray: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Returns the name by which a user would find the record."""

    def read_many(self, indices: Sequence[int]) -> np.ndarray:
        return np.stack([self.read(index) for index in indices])

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the data wherever it is stored, from all labels and 64 evenly spaced records."""
        spread = np.unique(np.linspace(0, len(self) - 1, 64).astype(int))
        return digest(self.labels, self.read_many(spread.tolist()))

    def hashes(self) -> ExampleHashes:
        """Returns the hashes by which the validation set is chosen, for each record but the mirror images."""
        return hashes_of_arrays(self.stamp, len(self) // (1 + self.mirrored), self.read)

    @property
    @abstractmethod
    def stamp(self) -> str:
        """A hash that changes whenever any record may have changed. It keys results cached from this source."""


class ArraySource(Source):
    """A split whose images are held in memory."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, origin: str) -> None:
        self.pixels, self.labels, self.origin = pixels, labels.astype(np.int64), origin
        self.shape = pixels.shape[1:]

    def read(self, index: int) -> np.ndarray:
        return self.pixels[index]

    def read_many(self, indices: Sequence[int]) -> np.ndarray:
        return self.pixels[indices]

    def name(self, index: int) -> str:
        return f"{self.origin} image {index}"

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.labels, self.shape, self.pixels)

    @property
    def stamp(self) -> str:
        return self.fingerprint


@dataclass
class LabelledDataset:
    layout: str
    train: Source
    val: Source | None = None
    class_names: list[str] | None = None
    latent_space: LatentSpace | None = None

    @property
    def classes(self) -> int:
        if self.class_names is not None:
            return len(self.class_names)
        return max(int(split.labels.max()) + 1 for split in (self.train, self.val) if split is not None)
