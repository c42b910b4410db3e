"""The reference images of an editing example, and the sizes at which a model sees them."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from lightning_diffusion.data.pictures import Picture, as_checked
from lightning_diffusion.files.images import to_array

Size = tuple[int, int]  # width, height
Sizing = Literal["auto", "aligned", "free", "original"]

_ASPECT_TOLERANCE = 0.01


class Reference(NamedTuple):
    """A checked reference image."""

    picture: Picture
    size: Size
    content: str  # a hash of the decoded pixels
    perceptual: str = ""
    stamp: str = ""

    def image(self) -> Image.Image:
        return as_checked(self.picture, self.stamp, self.content)


class FreeFrame(NamedTuple):
    """A reference's own geometry: it is resized, and then cropped around its centre."""

    resized: Size
    size: Size

    def pixels(self, image: Image.Image, mirrored: bool = False) -> np.ndarray:
        if mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        left, top = ((whole - kept) // 2 for whole, kept in zip(self.resized, self.size, strict=True))
        resized = image.resize(self.resized, Image.Resampling.LANCZOS)
        return to_array(resized.crop((left, top, left + self.size[0], top + self.size[1])))


@dataclass(frozen=True)
class ReferenceSizing:
    """The keys that size the references, and the rule of the model's own pipeline.

    An *aligned* reference gets its target's resize and crop, so that both lie on one grid. A *free* one keeps its own
    shape, at about the area of a square of `reference_resolution`.
    """

    reference_sizing: Sizing = "auto"
    reference_resolution: int | None = None
    multiple: int = 16  # of the sides
    stretches: bool = False  # to the area, as Qwen-Image does; FLUX.2 only shrinks, and then crops

    def is_aligned(self, reference: Size, target: Size) -> bool:
        if self.reference_sizing == "auto" and self.reference_resolution is None:
            return math.isclose(reference[0] / reference[1], target[0] / target[1], rel_tol=_ASPECT_TOLERANCE)
        return self.reference_sizing == "aligned"

    def free_frame(self, size: Size, resolution: int) -> FreeFrame:
        """Returns the geometry of a free reference in a run at `resolution`."""
        is_original, step = self.reference_sizing == "original", self.multiple
        side = self.reference_resolution or (math.inf if is_original else resolution)
        scale = math.sqrt(side**2 / (size[0] * size[1]))
        if self.stretches and not is_original:
            width, height = (max(step, round(length * scale / step) * step) for length in size)
            return FreeFrame((width, height), (width, height))
        width, height = (max(step, int(length * min(1, scale))) for length in size)
        return FreeFrame((width, height), (width // step * step, height // step * step))
