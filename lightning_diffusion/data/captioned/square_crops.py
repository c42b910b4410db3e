"""Square centre crops of a captioned dataset, used as the reference set for evaluation metrics."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.labelled.source import Source
from lightning_diffusion.files.images import centre_crop, to_array


class SquareCrops(Source):
    def __init__(self, items: Sequence[Item], side: int) -> None:
        self.items, self.labels, self.shape = items, np.full(len(items), -1), (3, side, side)

    def read(self, index: int) -> np.ndarray:
        return to_array(centre_crop(self.items[index].image(), self.shape[-1], self.name(index)))

    def name(self, index: int) -> str:
        return self.items[index].name

    @cached_property
    def fingerprint(self) -> str:
        return self.stamp

    @property
    def stamp(self) -> str:
        return digest(self.shape, [item.content for item in self.items])
