"""OsuFusion: an osu! beatmap for a song, by diffusing six signals (fauzanardh/OsuFusion)."""

from lightning_diffusion.recipes.osufusion.datamodule import OsuFusionData
from lightning_diffusion.recipes.osufusion.module import OsuFusionModule

__all__ = ["OsuFusionData", "OsuFusionModule"]
