"""The options of `sample`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from lightning_diffusion.diffusion.ddpm import DDPMSampling, Spacing
from lightning_diffusion.diffusion.flow import FlowSampling
from lightning_diffusion.recipes.osufusion.beatmaps.rating import MAX_STARS
from lightning_diffusion.recipes.osufusion.objectives import TIMESTEPS
from lightning_diffusion.recipes.osufusion.spread import Tier, levels_of

Setting = Annotated[float, Field(ge=0, le=10)]
Stars = Annotated[float, Field(ge=0, le=MAX_STARS)]


@dataclass(frozen=True, kw_only=True)
class OsuFusionSampling(FlowSampling, DDPMSampling):
    audio: Path | None = None
    # None: in a spread, what fits its stars
    cs: Setting | None = None
    ar: Setting | None = None
    od: Setting | None = None
    hp: Setting | None = None
    stars: Stars | Annotated[list[Stars], Field(min_length=1)] = 6.0  # A list makes a spread.
    bpm: Annotated[float, Field(ge=10, le=1000)] | None = None
    timing: Path | None = None  # a map or set of the same song. With neither this nor `bpm`, the tempo is estimated.
    snap: bool = True
    artist: str | None = None  # None: that of `timing`, or else the audio's tag
    title: str | None = None  # None: likewise, or else the audio file's name
    version: str | None = None
    # None: 35 for diffusion, 16 for flow
    steps: Annotated[int, Field(ge=1, le=TIMESTEPS)] | None = None  # type: ignore[assignment]
    solver: str | None = None  # type: ignore[assignment]  # None: ddim for diffusion, midpoint for flow
    spacing: Spacing = "leading"
    guidance: float = 2.0
    window: Annotated[int, Field(ge=32)] = 4096

    @property
    def levels(self) -> list[Tier]:
        return levels_of(self.stars, (self.cs, self.ar, self.od, self.hp))

    @property
    def context(self) -> np.ndarray:
        return self.levels[0].context
