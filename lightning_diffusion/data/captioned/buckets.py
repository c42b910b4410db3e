"""Aspect-ratio buckets by kohya's rule, and an order in which each optimizer step stays within one."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from PIL import Image

from lightning_diffusion.data.captioned.references import ReferenceSizing, Size
from lightning_diffusion.data.stream import EpochOrder
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import to_array

Interpolation = Literal["lanczos", "bicubic", "bilinear"]


@dataclass(frozen=True, kw_only=True)
class BucketSpec:
    """The rules by which images are assigned to buckets, resized and cropped."""

    resolution: int
    buckets: bool = False
    step: int = 64
    smallest: int = 256
    largest: int = 1024
    no_upscale: bool = False
    interpolation: Interpolation = "lanczos"
    fixed_size: Size | None = None  # of every image if there are no buckets, in the place of a square
    references: ReferenceSizing = field(default_factory=ReferenceSizing)

    @cached_property
    def sizes(self) -> list[Size]:
        """The buckets: each width with its tallest height within resolution² pixels, transposes, and the square."""
        if not self.step <= self.smallest <= self.resolution <= self.largest:
            raise UserError(
                f"Buckets need data.bucket_step ({self.step}) ≤ data.bucket_min ({self.smallest}) ≤ "
                f"data.resolution ({self.resolution}) ≤ data.bucket_max ({self.largest})."
            )
        sizes = {(self._floor(self.resolution),) * 2}
        for width in range(self._floor(self.smallest + self.step - 1), self.largest + 1, self.step):
            height = self._floor(min(self.largest, self.resolution**2 / width))
            if height >= self.smallest:
                sizes |= {(width, height), (height, width)}
        return sorted(sizes)

    def _floor(self, side: float) -> int:
        return int(side // self.step) * self.step

    def bucket(self, size: Size) -> Size:
        """Returns the size at which an image of `size` is trained."""
        width, height = size
        if not self.buckets:
            return self.fixed_size or (self.resolution, self.resolution)
        if self.no_upscale:
            shrink = min(1, self.resolution / math.sqrt(width * height))
            return max(self.step, self._floor(width * shrink + 1e-6)), max(
                self.step, self._floor(height * shrink + 1e-6)
            )
        return min(self.sizes, key=lambda bucket: abs(bucket[0] / bucket[1] - width / height))

    def place(self, size: Size, bucket: Size, position: float = 0.5) -> tuple[Size, int, int]:
        """Returns the resized image's size, and the crop's left and top. `position` slides the crop from 0 to 1."""
        scale = max(bucket[0] / size[0], bucket[1] / size[1])
        if self.buckets and self.no_upscale:
            scale = max(scale, min(1, self.resolution / math.sqrt(size[0] * size[1])))
        resized = max(bucket[0], round(size[0] * scale)), max(bucket[1], round(size[1] * scale))
        left, top = (min(r - b, int((r - b + 1) * position)) for r, b in zip(resized, bucket, strict=True))
        return resized, left, top

    def frame(
        self, image: Image.Image, bucket: Size, mirrored: bool = False, position: float = 0.5, like: Size | None = None
    ) -> np.ndarray:
        """Returns the image as uint8 (3, height, width): mirrored if asked, scaled to cover the bucket, and cropped.

        With `like`, it keeps the same part as an image of that size would.
        """
        resized, left, top = self.place(like or image.size, bucket, position)
        if mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        # Resampling only the kept box avoids enlarging all of a long, thin image.
        x, y = image.width / resized[0], image.height / resized[1]
        box = (left * x, top * y, min(image.width, (left + bucket[0]) * x), min(image.height, (top + bucket[1]) * y))
        return to_array(image.resize(bucket, Image.Resampling[self.interpolation.upper()], box))


@dataclass(frozen=True)
class Bucketing:
    """The `data.*` keys that, with a resolution, make a `BucketSpec`."""

    buckets: bool
    bucket_step: int | None
    bucket_min: int | None
    bucket_max: int | None
    bucket_no_upscale: bool
    interpolation: Interpolation
    fixed_size: Sequence[int] | None = None
    least_step: int = 1

    def framing(self, side: int) -> BucketSpec:
        """Returns the `BucketSpec` for a resolution. Defaults scale kohya's at 512 px: step 64, sides 256 to 1,024."""
        step = self.bucket_step or max(self.least_step, min(64, 2 ** max(0, side.bit_length() - 3)))
        return BucketSpec(
            resolution=side,
            buckets=self.buckets and not self.fixed_size,
            fixed_size=(self.fixed_size[0], self.fixed_size[1]) if self.fixed_size else None,
            step=step,
            smallest=self.bucket_min or max(self.least_step, side // 2),
            largest=self.bucket_max or 2 * side,
            no_upscale=self.bucket_no_upscale,
            interpolation=self.interpolation,
        )


def side_of_area(size: Sequence[int]) -> int:
    """Returns the side of a square of about this area that suits any model, for buckets, previews and class images."""
    return size[0] if size[0] == size[-1] else 32 * max(1, round(math.sqrt(size[0] * size[-1]) / 32))


class BucketOrder:
    """An order in which each bucket is its own shuffled stream, and gets steps in proportion to its size.

    After e epochs a bucket of n examples has had ⌈e·n/batch⌉ steps. So a small bucket trains from the first epoch, is
    not over-represented later, and any position can be found without replaying the ones before it.
    """

    def __init__(self, buckets: Sequence[Sequence[int]], seed: int, global_batch: int, start: int = 0) -> None:
        self.streams = [EpochOrder(indices, seed, f"bucket {number} ") for number, indices in enumerate(buckets)]
        self.counts = np.array([len(indices) for indices in buckets])
        self.seed, self.batch = seed, global_batch
        # A run whose batch size was changed on resuming starts between two multiples of it.
        self.origin = start % global_batch
        self._first, self._steps = 0, np.empty((0, 2), np.int64)

    def _steps_before(self, epoch: int) -> np.ndarray:
        return -(-epoch * self.counts // self.batch)

    def steps_for(self, epochs: int, batch: int) -> int:
        return sum(stream.steps_for(epochs, batch) for stream in self.streams)

    def __getitem__(self, position: int) -> int:
        step, offset = divmod(position - self.origin, self.batch)
        if not 0 <= step - self._first < len(self._steps):
            self._deal(step)
        bucket, turn = self._steps[step - self._first].tolist()
        return self.streams[bucket][turn * self.batch + offset]

    def _deal(self, step: int) -> None:
        """Lays out the epoch that holds `step`, as rows of (bucket, how many steps that bucket has had)."""
        epochs = range((step + 1) * self.batch + 1)
        epoch = bisect_right(epochs, step, key=lambda e: self._steps_before(e).sum()) - 1
        before, after = self._steps_before(epoch), self._steps_before(epoch + 1)
        buckets = np.repeat(np.arange(len(self.counts)), after - before)
        buckets = buckets[shuffled(self.seed, f"buckets {epoch}", len(buckets)).numpy()]
        turns = np.empty_like(buckets)
        turns[np.argsort(buckets, kind="stable")] = np.concatenate(
            [np.arange(*ends) for ends in zip(before, after, strict=True)]
        )
        self._first, self._steps = int(before.sum()), np.stack([buckets, turns], axis=1)
