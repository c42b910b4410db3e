"""The parts of a beatmap that OsuFusion uses, which leave out hit sounds, colours and the storyboard."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from lightning_diffusion.recipes.osufusion.beatmaps.curves import Curve, Segment

FIELD = (512, 384)
CENTRE = (256.0, 192.0)
MIN_VELOCITY, MAX_VELOCITY = 0.1, 10.0


class Tempo(NamedTuple):
    """An uninherited timing point."""

    time: float
    beat_length: float
    meter: int = 4


def tempo_at(tempos: Sequence[Tempo], time: float) -> Tempo:
    """Returns the timing point in force at `time`. The first one also covers earlier times."""
    return tempos[max(0, bisect_right(tempos, time, key=lambda tempo: tempo.time) - 1)]


@dataclass(frozen=True)
class HitObject:
    kind: Literal["circle", "slider", "spinner"]
    start: float
    end: float
    position: tuple[float, float] = CENTRE
    new_combo: bool = False
    segments: Sequence[Segment] = ()
    length: float = 0.0
    slides: int = 1
    velocity: float | None = None  # None: whichever gives it its length and duration

    @cached_property
    def curve(self) -> Curve:
        return Curve(self.segments, self.length)

    def positions(self, times: np.ndarray) -> np.ndarray:
        """Returns the cursor's positions, (count, 2), at `times` between the object's start and end."""
        if self.kind != "slider":
            return np.tile(self.position, (len(times), 1)).astype(float)
        travelled = (times - self.start) / max(self.end - self.start, 1e-9) * self.slides
        return self.curve.at(1 - np.abs(1 - travelled % 2))


class Difficulty(NamedTuple):
    cs: float = 5.0
    ar: float = 5.0
    od: float = 5.0
    hp: float = 5.0


@dataclass(frozen=True)
class Song:
    """The metadata that a set's difficulties share, besides their timing and the romanised names."""

    artist_unicode: str = ""
    title_unicode: str = ""
    source: str = ""
    tags: str = ""
    preview: int = -1
    kiai: Sequence[tuple[int, bool]] = ()  # when it turns on or off
    background: str = ""


@dataclass(frozen=True)
class Beatmap:
    objects: Sequence[HitObject]
    tempos: Sequence[Tempo]
    settings: Difficulty = field(default_factory=Difficulty)
    mode: int = 0
    audio: str = ""
    artist: str = ""
    title: str = ""
    version: str = ""
    song: Song = field(default_factory=Song)
    multiplier: float = 1.0
    breaks: Sequence[tuple[int, int]] = ()
