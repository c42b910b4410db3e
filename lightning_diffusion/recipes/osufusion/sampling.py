"""The options of `sample`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from lightning_diffusion.diffusion.ddpm import DDPMSampling, Spacing
from lightning_diffusion.diffusion.flow import FlowSampling
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Difficulty
from lightning_diffusion.recipes.osufusion.beatmaps.rating import MAX_STARS, context_of
from lightning_diffusion.recipes.osufusion.objectives import TIMESTEPS

Setting = Annotated[float, Field(ge=0, le=10)]


@dataclass(frozen=True, kw_only=True)
class OsuFusionSampling(FlowSampling, DDPMSampling):
    audio: Path | None = None
    cs: Setting = 4.0
    ar: Setting = 9.5
    od: Setting = 9.5
    hp: Setting = 4.0
    stars: Annotated[float, Field(ge=0, le=MAX_STARS)] = 6.0
    bpm: Annotated[float, Field(ge=10, le=1000)] | None = None
    timing: Path | None = None  # a map or set of the same song. With neither this nor `bpm`, the tempo is estimated.
    snap: bool = True
    artist: str = "Unknown artist"
    title: str | None = None  # None: the audio file's name
    version: str | None = None
    # None: 35 for diffusion, 16 for flow
    steps: Annotated[int, Field(ge=1, le=TIMESTEPS)] | None = None  # type: ignore[assignment]
    solver: str = "midpoint"  # which for diffusion stands for ddim
    spacing: Spacing = "leading"
    guidance: float = 2.0
    window: Annotated[int, Field(ge=32)] = 4096

    @property
    def settings(self) -> Difficulty:
        return Difficulty(self.cs, self.ar, self.od, self.hp)

    @property
    def context(self) -> np.ndarray:
        return context_of(self.settings, self.stars)
