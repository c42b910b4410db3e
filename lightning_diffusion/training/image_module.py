"""The base for recipes whose samples are pictures."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_diffusion import ranks
from lightning_diffusion.data.pictures import make_grid, save_png
from lightning_diffusion.errors import UserError
from lightning_diffusion.files import atomic_file
from lightning_diffusion.progress import progress_bar
from lightning_diffusion.training.module import DiffusionModule, SampleRequest

_GRID_LIMIT = 256


class ImageModule(DiffusionModule):
    @abstractmethod
    def generate(self, seeds: Sequence[int], sampling: Any) -> Tensor:
        """One sample per seed, in the scale that the model trains on. A seed's result must not depend on the others."""

    @abstractmethod
    def decode(self, samples: Tensor) -> Tensor:
        """uint8 pictures of `generate`'s results."""

    @abstractmethod
    def picture_side(self) -> int:
        """The side of the decoded pictures, in pixels."""

    def describe(self, seed: int, sampling: Any) -> dict[str, str]:
        """Notes to store in a sample's PNG file."""
        return {"seed": str(seed)}

    def pictures(self, seeds: Sequence[int], sampling: Any = None) -> Tensor:
        """uint8 (N, channels, height, width), one per seed."""
        return self.decode(self._generate_finite(seeds, sampling or self.sampling()))

    def preview_sampling(self) -> Any:
        return self.sampling()

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor]:
        sampling = self.preview_sampling()

        def draw(seeds: Sequence[int]) -> Tensor:
            return self.decode(self.generate(seeds, sampling))

        return {"samples": make_grid(torch.cat(list(ranks.map_batches(draw, range(count), batch_size))))}

    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        if request.decode:
            self.load_decoder()
        in_grid = request.seeds[:_GRID_LIMIT]
        tiles = {}
        with progress_bar("Sampling", len(request.seeds)) as bar:
            for seeds, count in ranks.split_batches(request.seeds, request.batch_size):
                samples = self._generate_finite(seeds, sampling)
                samples = (self.decode(samples) if request.decode else samples.float()).cpu()
                for seed, sample in zip(seeds[:count], samples, strict=False):
                    self._write_sample(request, seed, sample, sampling)
                    if request.decode and seed in in_grid:
                        tiles[seed] = sample.clone()
                bar.update(min(count * ranks.world_size(), len(request.seeds) - bar.n))
        tiles = {seed: tile for share in ranks.gather(tiles) for seed, tile in share.items()}
        if request.decode and ranks.rank() == 0:
            save_png(make_grid(torch.stack([tiles[seed] for seed in in_grid])), request.out / "grid.png")

    def _generate_finite(self, seeds: Sequence[int], sampling: Any) -> Tensor:
        samples = self.generate(seeds, sampling)
        if not samples.isfinite().all():
            raise UserError("The sampler diverged. Try more steps, less guidance or trainer.precision=32.")
        return samples

    def _write_sample(self, request: SampleRequest, seed: int, sample: Tensor, sampling: Any) -> None:
        folder: Path = request.out / f"{seed - seed % 1000:06d}" if request.subdirs else request.out
        if request.decode:
            save_png(sample, folder / f"{seed:06d}.png", self.describe(seed, sampling))
        else:
            with atomic_file(folder / f"{seed:06d}.npy", durable=False) as file:
                np.save(file, sample.numpy())
