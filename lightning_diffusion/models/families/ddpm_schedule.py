"""Building a DDIM scheduler and the DDPM objective from a diffusers scheduler's settings."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from lightning_diffusion.diffusion.ddpm import DDPM
from lightning_diffusion.errors import UserError

log = logging.getLogger(__name__)


def ddim_scheduler(settings: Mapping[str, Any]) -> Any:
    """Returns a diffusers DDIM scheduler that matches this package's default sampler."""
    from diffusers import DDIMScheduler

    ours = {"clip_sample": False, "set_alpha_to_one": True, "timestep_spacing": "trailing"}
    try:
        with torch.device("cpu"):  # Its values are read even when the network is only being measured.
            return DDIMScheduler(**{**settings, **ours})
    except (NotImplementedError, TypeError) as error:
        raise UserError(f"model.scheduler is not a valid DDPM schedule: {error}") from error


def ddpm_objective(settings: Mapping[str, Any], min_snr_gamma: float | None) -> DDPM:
    scheduler = ddim_scheduler(settings)
    prediction = scheduler.config.prediction_type
    if prediction not in ("epsilon", "v_prediction"):
        raise UserError(f"The model predicts {prediction}. Set model.prediction_type to epsilon or v_prediction.")
    if scheduler.alphas_cumprod[-1] == 0:
        if prediction == "epsilon":
            raise UserError(
                "With zero terminal SNR, the last timestep's ε says nothing about the picture. "
                "Set model.prediction_type=v_prediction or model.zero_terminal_snr=false."
            )
        if min_snr_gamma:
            log.warning("model.min_snr_gamma gives no weight to zero SNR, so the first sampling step goes untrained.")
    return DDPM(scheduler.alphas_cumprod.float(), prediction, min_snr_gamma, settings.get("steps_offset", 0))
