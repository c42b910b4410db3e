"""The base class for a recipe whose samples are images."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_diffusion.data.stream import Batch
from lightning_diffusion.sampling.files import SampleRequest, finite, sample_notes
from lightning_diffusion.sampling.images import preview_grid, write_images
from lightning_diffusion.training.module import DiffusionModule


class ImageModule(DiffusionModule):
    """A module that derives its previews, sample files and scores from `generate` and `decode`."""

    sample_seeds, evaluation_seeds = "0-63", "0-499"

    @abstractmethod
    def generate(self, seeds: Sequence[int], sampling: Any) -> Tensor:
        """Returns one sample per seed, in the scale that the model trains on. The seeds are independent."""

    @abstractmethod
    def decode(self, samples: Tensor) -> Tensor:
        """Returns the uint8 images of `generate`'s results."""

    @abstractmethod
    def picture_side(self) -> int:
        """Returns the side of the decoded images, in pixels."""

    def describe(self, seed: int, sampling: Any) -> dict[str, str]:
        """Returns the notes to store in a sample's PNG file."""
        return {"seed": str(seed), **sample_notes(sampling, self.run.choices)}

    def pictures(self, seeds: Sequence[int], sampling: Any = None) -> Tensor:
        """Returns a uint8 image for each seed, shaped (N, channels, height, width)."""
        return self.decode(finite(self.generate(seeds, sampling or self.sampling())))

    def preview_sampling(self) -> Any:
        return self.sampling()

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor]:
        return {"samples": preview_grid(self, self.preview_sampling(), count, batch_size)}

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        sampling = self.preview_sampling()
        self.decode(self.generate(range(count), replace(sampling, steps=2) if hasattr(sampling, "steps") else sampling))

    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        write_images(self, request, sampling, sample_notes(sampling, self.run.choices))
