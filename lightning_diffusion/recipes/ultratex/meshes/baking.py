"""Baking six views into a texture."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from lightning_diffusion.recipes.ultratex.meshes.atlas import texel_rows
from lightning_diffusion.recipes.ultratex.meshes.mesh import Mesh
from lightning_diffusion.recipes.ultratex.meshes.rendering import Surface

_MIN_FACING = 0.15
_FILL_ROUNDS = 64


class Baker:
    """A projection of views onto a texture: each pixel adds its colour to one texel, weighted by (n·d)⁴.

    Here n is the pixel's normal, and d the direction of the camera.
    """

    def __init__(self, surfaces: Iterable[Surface], size: int) -> None:
        self.size, self._views = size, []
        for surface in surfaces:
            uv, facing = surface.at(surface.mesh.uv), surface.normals @ surface.pose.axes[2]
            column, row = ((x * size).astype(int).clip(0, size - 1) for x in (uv[:, 0], 1 - uv[:, 1]))
            # Grazing pixels count only where no view does better, as on the inner wall of a pot.
            weight = np.where(facing > _MIN_FACING, facing**4, 1e-9)
            self._views.append((surface.hit, row * size + column, weight))

    def bake(self, views: Sequence[Image.Image]) -> Image.Image:
        """Returns the RGB texture. `views` are RGBA, so that resizing them does not mix the background into edges."""
        sums = np.zeros((4, self.size**2))
        for view, (hit, texels, weight) in zip(views, self._views, strict=True):
            pixels = np.asarray(view.resize(hit.shape, Image.Resampling.BILINEAR))[hit]
            weight = weight * (pixels[:, 3] >= 32)  # Fainter pixels have too few bits of colour left.
            for total, values in zip(sums, (*pixels.T[:3], 1), strict=True):
                total += np.bincount(texels, weight * values, self.size**2)
        colours = (sums[:3] / np.maximum(sums[3], 1e-30)).T.reshape(self.size, self.size, 3)
        return Image.fromarray(fill_holes(colours, sums[3].reshape(self.size, -1) > 0).round().astype(np.uint8))


def fill_holes(colours: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns `colours` with the texels that are not `known` filled in.

    In each round, a texel takes the mean of its filled neighbours. Texels still unreached take the overall mean.
    """
    if not known.any():
        return np.full_like(colours, 128)
    rounds = ndimage.distance_transform_cdt(~known, "chessboard")
    done, filled = np.pad(known, 1), np.pad(colours * known[..., None], ((1, 1), (1, 1), (0, 0)))
    around = [(down, across) for down in range(3) for across in range(3)]
    for number in range(1, min(_FILL_ROUNDS, rounds.max()) + 1):
        rows, columns = np.nonzero(rounds == number)
        total, count = (sum(x[rows + i, columns + j].astype(float) for i, j in around) for x in (filled, done))
        filled[rows + 1, columns + 1], done[rows + 1, columns + 1] = total / np.array(count)[:, None], True
    return np.where(done[..., None], filled, colours[known].mean(0))[1:-1, 1:-1]


def baked_alpha(mesh: Mesh, size: int) -> Image.Image:
    """Bakes the mesh's own transparency into an alpha channel, which a new base colour texture must carry."""
    pieces = [(hit, points.base_colour[:, 3]) for hit, points in texel_rows(mesh, size)]
    known, values = map(np.concatenate, zip(*pieces, strict=True))
    alpha = np.zeros(size**2)
    alpha[known] = values.clip(0, 1) * 255
    filled = fill_holes(alpha.reshape(size, size, 1), known.reshape(size, size))
    return Image.fromarray(filled[..., 0].round().astype(np.uint8))
