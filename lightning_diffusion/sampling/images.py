"""Sampling images from any module that makes them: preview grids, PNG files and batches."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import make_grid, save_png
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.sampling.files import (
    SampleRequest,
    check_replaceable,
    finite,
    keep_other_prompts,
    save_undecoded,
)
from lightning_diffusion.sampling.npz_batches import names_a_batch, write_batch

log = logging.getLogger(__name__)

_GRID_LIMIT = 256


@runtime_checkable
class ImageGenerator(Protocol):
    """A module whose samples are images. `ImageModule` describes the methods."""

    def generate(self, seeds: Sequence[int], sampling: Any) -> Tensor: ...

    def decode(self, samples: Tensor) -> Tensor: ...

    def pictures(self, seeds: Sequence[int], sampling: Any = None) -> Tensor: ...

    def picture_side(self) -> int: ...

    def describe(self, seed: int, sampling: Any) -> dict[str, str]: ...

    def check_sampling(self) -> None: ...


def preview_grid(module: ImageGenerator, sampling: Any, count: int, batch_size: int) -> Tensor:
    """Returns a grid of the images of the first `count` seeds. Every rank must call this."""

    def draw(seeds: Sequence[int]) -> Tensor:
        return module.decode(module.generate(seeds, sampling))

    batches = []
    with progress_bar("Previews", count, leave=False) as bar:
        for batch in ranks.map_batches(draw, range(count), batch_size):
            batches.append(batch)
            bar.update(len(batch))
    return make_grid(torch.cat(batches))


def mixed_preview_grid(module: ImageGenerator, requests: Sequence[tuple[int, Any]]) -> Tensor:
    """Returns a grid of one image for each seed and its options. Every rank must call this.

    Each rank draws them all, since their steps may differ and sharded ranks must make the same passes.
    """
    pictures = []
    with progress_bar("Previews", len(requests), leave=False) as bar:
        for seed, sampling in requests:
            pictures.append(module.decode(module.generate([seed], sampling))[0].cpu())
            bar.update()
    height, width = (max(picture.shape[axis] for picture in pictures) for axis in (1, 2))
    padded = [functional.pad(one, (0, width - one.shape[2], 0, height - one.shape[1]), value=64) for one in pictures]
    return make_grid(torch.stack(padded))


def write_images(module: ImageGenerator, request: SampleRequest, sampling: Any, notes: Mapping[str, str]) -> None:
    """Writes a file for each seed and a grid with `notes` as its metadata, or else one `.npz` batch."""
    if names_a_batch(request.out):
        _write_batch(module, request, sampling)
        return
    if request.decode:
        module.check_sampling()
        keep_other_prompts(request, lambda seed: module.describe(seed, sampling).get("prompt"))
    _check_destination(request)
    in_grid = request.seeds[:_GRID_LIMIT]
    tiles = {}
    with progress_bar("Sampling", len(request.seeds)) as bar:
        for seeds, count in ranks.split_batches(request.seeds, request.batch_size):
            samples = finite(module.generate(seeds, sampling))
            samples = (module.decode(samples) if request.decode else samples.float()).cpu()
            for seed, sample in zip(seeds[:count], samples, strict=False):
                _write_sample(module, request, seed, sample, sampling)
                if request.decode and seed in in_grid:
                    tiles[seed] = sample.clone()
            bar.update(min(count * ranks.world_size(), len(request.seeds) - bar.n))
    tiles = {seed: tile for share in ranks.gather(tiles) for seed, tile in share.items()}
    if request.decode and ranks.rank() == 0:
        grid = make_grid(torch.stack([tiles[seed] for seed in in_grid]))
        save_png(grid, request.out / "grid.png", {"seed": "several", **notes})


def _write_batch(module: ImageGenerator, request: SampleRequest, sampling: Any) -> None:
    if request.subdirs or not request.decode:
        raise UserError(f"out={request.out} holds pictures in one array, so leave out subdirs and decode.")
    check_replaceable([request.out])
    module.check_sampling()

    def batches() -> Iterator[Tensor]:
        with progress_bar("Sampling", len(request.seeds)) as bar:
            for batch in ranks.map_batches(
                partial(module.pictures, sampling=sampling), request.seeds, request.batch_size
            ):
                yield batch
                bar.update(len(batch))

    if ranks.rank() == 0:
        classes = [module.describe(seed, sampling).get("class_idx") for seed in request.seeds]
        labels = [int(label) for label in classes if label is not None]
        write_batch(request.out, batches(), len(request.seeds), labels or None)
    else:
        deque(batches(), maxlen=0)


def _write_sample(module: ImageGenerator, request: SampleRequest, seed: int, sample: Tensor, sampling: Any) -> None:
    if request.decode:
        save_png(sample, request.path(seed, ".png"), module.describe(seed, sampling))
    else:
        save_undecoded(sample, request.path(seed, ".npy"))


def _check_destination(request: SampleRequest) -> None:
    """Refuses to overwrite files other than earlier samples, since datasets number their images the same way."""
    ending = ".png" if request.decode else ".npy"
    paths = {request.path(seed, ending) for seed in request.seeds}
    check_replaceable([*paths, request.out / "grid.png"] if request.decode else paths)
    if others := len(set(request.out.glob("[0-9]" * 6 + f"*{ending}")) - paths):
        log.info("%s also holds %s samples of other seeds, which stay as they are.", request.out, others)
