"""Score matching on the kept patches, plus reconstruction of the dropped ones."""

import torch
from torch import Tensor

from lightning_diffusion.recipes.maskdit.layers import patchify


def masked_loss(
    denoised: Tensor, clean: Tensor, noisy: Tensor, weight: Tensor, keep: Tensor | None, patch: int, mae_weight: float
) -> dict[str, Tensor]:
    """Returns the per-example `loss`, and with masking also its terms: loss = dsm + mae_weight·mae.

    dsm is `weight` times the squared error over kept patches. mae is the squared distance, over dropped patches, to
    the noisy input standardised within each patch.
    """
    if keep is None:
        return {"loss": weight * (denoised - clean).square().flatten(1).mean(1)}

    prediction = patchify(denoised, patch)
    errors = (prediction - patchify(clean, patch)).square().mean(-1)
    dsm = weight * errors.gather(1, keep).mean(1)
    if not mae_weight:
        return {"loss": dsm}

    target = patchify(noisy, patch)
    variance, mean = torch.var_mean(target, dim=-1, keepdim=True)
    errors = (prediction - (target - mean) / (variance + 1e-6).sqrt()).square().mean(-1)
    mae = errors.scatter(1, keep, 0.0).sum(1) / (errors.shape[1] - keep.shape[1])
    return {"loss": dsm + mae_weight * mae, "dsm": dsm, "mae": mae}
