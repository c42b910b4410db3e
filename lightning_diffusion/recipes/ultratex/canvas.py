"""The 2×3 canvas of an object's six views, and its foreground tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import on_white
from lightning_diffusion.files.images import to_array
from lightning_diffusion.models.encoders.latent_codec import TOKEN_SIDE

VIEW_NAMES = ("front", "left", "back", "right", "top", "bottom")

MAX_RESOLUTION = 4096

_READING_ORDER = [0, 1, 3, 2, 4, 5]  # This permutation is its own inverse.
_DEGRADED_SIDE = 512


class Views(NamedTuple):
    """The pixels and token masks of six views, or of one reference image. A view is R pixels, or g tokens, wide."""

    pixels: Tensor  # uint8 (views, 4, R, R): the colour over white, and alpha
    mask: Tensor  # bool (views, g, g): the tokens that are kept

    @property
    def cells(self) -> Tensor:
        """The kept tokens' row-major indices in the whole canvas."""
        return join(self.mask).flatten().nonzero()[:, 0]

    @property
    def foreground(self) -> Tensor:
        return self.pixels[:, 3:] > 0


class Tokens(NamedTuple):
    values: Tensor  # (count, width)
    cells: Tensor  # (count,)


def check_resolution(side: int, key: str) -> None:
    if side % TOKEN_SIDE or side > MAX_RESOLUTION:
        raise UserError(f"{key}={side} must be a multiple of {TOKEN_SIDE}, up to {MAX_RESOLUTION}.")


def join(views: Tensor) -> Tensor:
    """Tiles views (6, ..., h, w) into a canvas (..., 2h, 3w) with rows (0, 1, 3) and (2, 4, 5).

    A single view is its own canvas.
    """
    if len(views) == 1:
        return views[0]
    return torch.cat([torch.cat([views[k] for k in row], -1) for row in (_READING_ORDER[:3], _READING_ORDER[3:])], -2)


def split(canvas: Tensor) -> Tensor:
    tiles = [tile for row in canvas.chunk(2, -2) for tile in row.chunk(3, -1)]
    return torch.stack([tiles[place] for place in _READING_ORDER])


def gather(canvas: Tensor, cells: Tensor) -> Tokens:
    """Returns the tokens at `cells` of a canvas of shape (width, rows, columns)."""
    return Tokens(canvas.flatten(1).T[cells], cells)


def scatter(tokens: Tokens, background: Tensor) -> Tensor:
    """Returns a copy of the canvas `background` with the tokens written into their cells."""
    return background.flatten(1).index_copy(1, tokens.cells, tokens.values.T).view_as(background)


def token_mask(alpha: Image.Image, grid: int) -> Tensor:
    """Returns the cells that are non-zero once `alpha` is resized to the grid, and their lower and right neighbours."""
    mask = np.asarray(alpha.resize((grid, grid), Image.Resampling.BILINEAR)) > 0
    mask[1:] |= mask[:-1].copy()
    mask[:, 1:] |= mask[:, :-1].copy()
    return torch.from_numpy(mask)


def frame_views(images: Sequence[Image.Image], side: int) -> Views:
    """Resizes RGBA images of any size to `side`, and returns their pixels and token masks."""
    resized = [image.resize((side, side), Image.Resampling.BILINEAR) for image in images]
    pixels = [_stacked(on_white(image), image.getchannel("A")) for image in resized]
    masks = [token_mask(image.getchannel("A"), side // TOKEN_SIDE) for image in images]
    return Views(torch.stack(pixels), torch.stack(masks))


def frame_reference(image: Image.Image, side: int, degrade: bool = False) -> Views:
    """Resizes a reference image to `side`, and returns its pixels and token mask.

    `degrade` also resizes it to 512 px and back, as users' reference images often have no more detail.
    """
    image = image.resize((side, side), Image.Resampling.BILINEAR)
    colour, alpha = on_white(image), image.getchannel("A")
    if degrade:
        for size in (_DEGRADED_SIDE, side):
            colour, alpha = (part.resize((size, size), Image.Resampling.BILINEAR) for part in (colour, alpha))
    return Views(_stacked(colour, alpha)[None], token_mask(alpha, side // TOKEN_SIDE)[None])


def _stacked(colour: Image.Image, alpha: Image.Image) -> Tensor:
    return torch.from_numpy(np.concatenate([to_array(colour), to_array(alpha)]))
