"""The options of `sample`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from lightning_diffusion.diffusion.ddpm import DDPMSampling, Spacing
from lightning_diffusion.diffusion.flow import FlowSampling
from lightning_diffusion.diffusion.samplers import Sampler
from lightning_diffusion.recipes.osufusion.beatmaps.rating import MAX_STARS
from lightning_diffusion.recipes.osufusion.objectives import TIMESTEPS
from lightning_diffusion.recipes.osufusion.spread import Tier, levels_of

Setting = Annotated[float, Field(ge=0, le=10)]
Stars = Annotated[float, Field(ge=0, le=MAX_STARS)]

_USUAL_STARS = 6.0


@dataclass(frozen=True, kw_only=True)
class OsuFusionSampling(FlowSampling, DDPMSampling):
    """The sampling options of OsuFusion.

    Args:
        audio: The song: an MP3, Ogg Vorbis, WAV, FLAC, Opus or M4A file.
        cs: The circle size; by default 4, or in a spread what suits the star rating.
        ar: The approach rate; by default 9.5, or in a spread what suits the star rating.
        od: The overall difficulty; by default 9.5, or in a spread what suits the star rating.
        hp: The HP drain; by default 4, or in a spread what suits the star rating.
        stars: The star rating; by default 6, which is not enforced. A list makes a spread, named from Easy to Expert+.
        stars_tolerance: A difficulty that is further than this from `stars` is corrected, or else refused.
        rhythm: The hits: `likeliest`, which is the default for a flow with pulses, or `sampled`, which vary by seed.
        bpm: A constant tempo. With neither this nor `timing`, the tempo is estimated from the audio.
        timing: An `.osu`, `.osz` or set folder of the same song, whose timing points, metadata and background to use.
        snap: Snaps objects to divisions of the beat.
        artist: The artist; by default that of `timing`, or else the audio's tag.
        title: The title; by default that of `timing`, or else the audio's tag, or else its file name.
        version: The start of each difficulty's name, before its seed or its level in a spread.
        steps: The sampling steps, or for flow the time points; by default 35 for diffusion and 16 for flow.
        solver: The ODE solver; by default `ddim` for diffusion and `midpoint` for flow.
        spacing: The timestep spacing of the diffusion objective: `leading` or `trailing`.
        guidance: The classifier-free guidance scale for the difficulty settings and star rating.
        window: The length in frames of the overlapping windows that the song is cut into; a run sets `data.frames`.
    """

    audio: Path | None = None
    cs: Setting | None = None
    ar: Setting | None = None
    od: Setting | None = None
    hp: Setting | None = None
    stars: Stars | Annotated[list[Stars], Field(min_length=1)] | None = None
    stars_tolerance: Annotated[float, Field(gt=0)] = 1.0
    rhythm: Literal["likeliest", "sampled"] | None = None
    bpm: Annotated[float, Field(ge=10, le=1000)] | None = None
    timing: Path | None = None
    snap: bool = True
    artist: str | None = None
    title: str | None = None
    version: str | None = None
    steps: Annotated[int, Field(ge=1, le=TIMESTEPS)] | None = None  # type: ignore[assignment]
    solver: str | Sampler | None = None  # type: ignore[assignment]
    spacing: Spacing = "leading"
    guidance: float = 2.0
    window: Annotated[int, Field(ge=32)] = 4096

    @property
    def levels(self) -> list[Tier]:
        return levels_of(_USUAL_STARS if self.stars is None else self.stars, (self.cs, self.ar, self.od, self.hp))

    @property
    def allowed_miss(self) -> float:
        """A rating that nobody asked for is not enforced."""
        return math.inf if self.stars is None else self.stars_tolerance

    @property
    def context(self) -> np.ndarray:
        return self.levels[0].context
