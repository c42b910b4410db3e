"""How many tokens an example has, and the shapes of its batch, for `plan`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_diffusion.recipes.ultratex.canvas import TOKEN_SIDE
from lightning_diffusion.recipes.ultratex.data.assets import Asset
from lightning_diffusion.recipes.ultratex.data.examples import Part, ViewSettings
from lightning_diffusion.training.datamodule import shaped

_VIEWS = {"target": 6, "normals": 6, "reference": 1}


def covering(share: float, side: int) -> dict[str, int]:
    """Returns token counts by role (target, normals, reference) for an object covering `share` of every view."""
    return {role: max(1, round(share * views * (side // TOKEN_SIDE) ** 2)) for role, views in _VIEWS.items()}


def counted(asset: Asset, framing: ViewSettings) -> dict[str, int]:
    """Returns the asset's token count for each role, taking the reference image with the most tokens."""
    numbers = {"target": [0], "normals": [0], "reference": range(len(asset.references()))}
    return {role: max(len(framing.views(Part(asset, role, n)).cells) for n in numbers[role]) for role in _VIEWS}


def shaped_batch(
    counts: Mapping[str, int], framing: ViewSettings, size: int, cached_width: int | None, text: Tensor | None
) -> dict[str, Tensor]:
    """Returns a placeholder batch with the shapes that `AssetExamples.load` gives.

    `cached_width` is a token's width if tokens come from the cache, and otherwise None.
    """
    side, example = framing.side, {} if text is None else {"text": text}
    for role in _VIEWS if framing.conditions else ["target"]:
        example[f"{role}/cells"] = shaped(counts[role], dtype=torch.int64)
        if cached_width:
            example[f"{role}/values"] = shaped(counts[role], cached_width)
        if not (cached_width and framing.conditions):
            example[f"{role}/pixels"] = shaped(_VIEWS[role], 4, side, side, dtype=torch.uint8)
            example[f"{role}/mask"] = shaped(_VIEWS[role], side // TOKEN_SIDE, side // TOKEN_SIDE, dtype=torch.bool)
    return {f"{place}/{name}": tensor for place in range(size) for name, tensor in example.items()}
