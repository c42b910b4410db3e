"""Judging results with upstream's contact sheet and with foreground PSNR."""

import math

import torch
from torch import Tensor

from lightning_diffusion.recipes.ultratex.canvas import Views, join
from lightning_diffusion.recipes.ultratex.data.assets import NORMALS, Asset


def foreground_psnr(result: Tensor, truth: Views) -> float:
    """Returns the PSNR in dB over the object's pixels in all six views: 10·log₁₀(4/MSE) on [−1, 1], at most 100."""
    errors = (result.float() - truth.pixels[:, :3].float()).square()[truth.foreground.expand(-1, 3, -1, -1)]
    return -10 * math.log10(max(errors.mean().item() / 255**2, 1e-10))


def contact_sheet(
    reference: Tensor, normals: Tensor, result: Tensor, positions: Tensor | None, truth: Tensor | None
) -> Tensor:
    """Returns a sheet of 7×4 views: positions and ground truth above; reference image, normals and result below."""
    side = result.shape[-1]
    sheet = torch.full((3, 4 * side, 7 * side), 255, dtype=torch.uint8)
    for views, column, row in ((reference, 0, 2), (positions, 1, 0), (normals, 1, 2), (truth, 4, 0), (result, 4, 2)):
        if views is not None:
            canvas = join(views[:, :3])
            sheet[:, row * side :, column * side :][:, : canvas.shape[1], : canvas.shape[2]] = canvas
    return sheet


def asset_sheet(asset: Asset, result: Tensor, target: str, degrade: bool) -> Tensor:
    side = result.shape[-1]
    positions, truth = (
        asset.views(kind, side).pixels if all(path.is_file() for path in asset.files(kind)) else None
        for kind in ("position", target)
    )
    reference = asset.reference(0, side, degrade)
    return contact_sheet(reference.pixels, asset.views(NORMALS, side).pixels, result, positions, truth)
