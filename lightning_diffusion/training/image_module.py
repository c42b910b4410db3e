"""The base for recipes whose samples are pictures."""

import logging
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.data.stream import Batch
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import make_grid, save_png
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.sampling.files import SampleRequest, check_replaceable, finite, save_undecoded
from lightning_diffusion.sampling.npz_batches import names_a_batch, write_batch
from lightning_diffusion.training.module import DiffusionModule

log = logging.getLogger(__name__)

_GRID_LIMIT = 256


class ImageModule(DiffusionModule):
    sample_seeds, evaluation_seeds = "0-63", "0-499"

    fewest_steps = 2  # that the sampler can take
    latent_scale: Tensor
    latent_shift: Tensor

    @abstractmethod
    def generate(self, seeds: Sequence[int], sampling: Any) -> Tensor:
        """One sample per seed, in the scale that the model trains on. A seed's result must not depend on the others."""

    @abstractmethod
    def decode(self, samples: Tensor) -> Tensor:
        """uint8 pictures of `generate`'s results."""

    @abstractmethod
    def picture_side(self) -> int:
        """The side of the decoded pictures, in pixels."""

    def set_latent_space(self, scale: Sequence[float], shift: Sequence[float]) -> None:
        """For a model of latents: one value of each, or one for each channel."""
        for name, values in (("latent_scale", scale), ("latent_shift", shift)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def scale_latents(self, latents: Tensor) -> Tensor:
        return (latents - self.latent_shift) * self.latent_scale

    def unscale_latents(self, samples: Tensor) -> Tensor:
        return samples / self.latent_scale + self.latent_shift

    def describe(self, seed: int, sampling: Any) -> dict[str, str]:
        """Notes to store in a sample's PNG file."""
        return {"seed": str(seed), **self.sample_notes(sampling)}

    def pictures(self, seeds: Sequence[int], sampling: Any = None) -> Tensor:
        """uint8 (N, channels, height, width), one per seed."""
        return self.decode(finite(self.generate(seeds, sampling or self.sampling())))

    def preview_sampling(self) -> Any:
        return self.sampling()

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor]:
        sampling = self.preview_sampling()

        def draw(seeds: Sequence[int]) -> Tensor:
            return self.decode(self.generate(seeds, sampling))

        return {"samples": make_grid(torch.cat(list(ranks.map_batches(draw, range(count), batch_size))))}

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        sampling = self.preview_sampling()
        self.decode(
            self.generate(
                range(count), replace(sampling, steps=self.fewest_steps) if hasattr(sampling, "steps") else sampling
            )
        )

    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        if names_a_batch(request.out):
            self._write_batch(request, sampling)
            return
        _check_destination(request)
        if request.decode:
            self.check_sampling()
        in_grid = request.seeds[:_GRID_LIMIT]
        tiles = {}
        with progress_bar("Sampling", len(request.seeds)) as bar:
            for seeds, count in ranks.split_batches(request.seeds, request.batch_size):
                samples = finite(self.generate(seeds, sampling))
                samples = (self.decode(samples) if request.decode else samples.float()).cpu()
                for seed, sample in zip(seeds[:count], samples, strict=False):
                    self._write_sample(request, seed, sample, sampling)
                    if request.decode and seed in in_grid:
                        tiles[seed] = sample.clone()
                bar.update(min(count * ranks.world_size(), len(request.seeds) - bar.n))
        tiles = {seed: tile for share in ranks.gather(tiles) for seed, tile in share.items()}
        if request.decode and ranks.rank() == 0:
            grid = make_grid(torch.stack([tiles[seed] for seed in in_grid]))
            save_png(grid, request.out / "grid.png", {"seed": "several", **self.sample_notes(sampling)})

    def _write_batch(self, request: SampleRequest, sampling: Any) -> None:
        if request.subdirs or not request.decode:
            raise UserError(f"out={request.out} holds pictures in one array, so leave out subdirs and decode.")
        check_replaceable([request.out])
        self.check_sampling()

        def batches() -> Iterator[Tensor]:
            with progress_bar("Sampling", len(request.seeds)) as bar:
                for batch in ranks.map_batches(
                    partial(self.pictures, sampling=sampling), request.seeds, request.batch_size
                ):
                    yield batch
                    bar.update(len(batch))

        if ranks.rank() == 0:
            classes = [self.describe(seed, sampling).get("class_idx") for seed in request.seeds]
            labels = [int(label) for label in classes if label is not None]
            write_batch(request.out, batches(), len(request.seeds), labels or None)
        else:
            deque(batches(), maxlen=0)

    def _write_sample(self, request: SampleRequest, seed: int, sample: Tensor, sampling: Any) -> None:
        if request.decode:
            save_png(sample, request.path(seed, ".png"), self.describe(seed, sampling))
        else:
            save_undecoded(sample, request.path(seed, ".npy"))


def _check_destination(request: SampleRequest) -> None:
    """Earlier samples may be replaced, but datasets number their pictures the same way."""
    ending = ".png" if request.decode else ".npy"
    paths = {request.path(seed, ending) for seed in request.seeds}
    check_replaceable([*paths, *[request.out / "grid.png"] * request.decode])
    if others := len(set(request.out.glob("[0-9]" * 6 + f"*{ending}")) - paths):
        log.info("%s also holds %s samples of other seeds, which stay as they are.", request.out, others)
