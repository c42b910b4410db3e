"""Building batches from a source of labelled images or latents."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lightning_diffusion.data.labelled.source import Source
from lightning_diffusion.data.stream import Examples
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.files.images import to_image


class LabelledExamples(Examples):
    def __init__(self, source: Source, indices: Any, flip: bool = False) -> None:
        self.source, self.indices, self.flip = source, indices, flip

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        records = torch.from_numpy(self.source.read_many(indices))
        if self.flip:
            records = torch.where(random.uniform("flip", 1, 1, 1) < 0.5, records.flip(-1), records)
        kind = "pixels" if records.dtype == torch.uint8 else "moments"
        return {kind: records, "labels": torch.from_numpy(self.source.labels[indices])}

    def name(self, index: int) -> str:
        return self.source.name(index)

    def image(self, index: int) -> Image.Image:
        """Returns the example as an image. The source must not hold latents."""
        return to_image(self.source.read(index))
