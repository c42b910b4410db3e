"""A song's timing points, and what is doubtful about them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lightning_diffusion.errors import listing
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Tempo
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import grid_fit
from lightning_diffusion.recipes.osufusion.timing.bars import find_downbeat
from lightning_diffusion.recipes.osufusion.timing.drift import follow_beats
from lightning_diffusion.recipes.osufusion.timing.grids import Stretch, find_stretches, grid_of
from lightning_diffusion.recipes.osufusion.timing.hearing import Heard, hear
from lightning_diffusion.recipes.osufusion.timing.octaves import chances

# These are log-likelihoods of the mean onset. Most songs have one tempo, and more points always fit a little better.
_CHANGE_GAIN, _DRIFT_GAIN, _POOR_FIT = 0.3, 0.6, -0.6
_MAX_STRETCHES = 4
_CLEAR_LEAD = 3  # in votes for a downbeat
_SLACK_MS = 30
# The probabilities of another octave that are worth a warning.
_MAY_HALVE, _MAY_DOUBLE = 0.12, 0.04

# Maps are timed this much before the onsets that we hear, in MP3 and in Ogg alike. The game's editor draws its waveform
# 20 ms early for the latency that old maps have built in, and a real sound takes the rest to peak.
LEAD_MS = 26


@dataclass(frozen=True)
class Timing:
    tempos: list[Tempo]  # empty if there are too few onsets
    doubts: list[str]

    def __str__(self) -> str:
        points = [f"{60_000 / tempo.beat_length:.6g} BPM from {tempo.time / 1000:.3f} s" for tempo in self.tempos]
        return listing(points, 4)


def estimate_timing(samples: np.ndarray, bpm: float | None = None) -> Timing:
    """Returns the song's timing points and the doubts about them. With a `bpm`, only the offset is estimated."""
    timing = timing_of(hear(samples), bpm)
    return replace(timing, tempos=[tempo._replace(time=tempo.time - LEAD_MS) for tempo in timing.tempos])


def timing_of(heard: Heard, bpm: float | None = None) -> Timing:
    if (grid := grid_of(heard, heard.onsets, bpm)) is None:
        return Timing([Tempo(0, 60_000 / bpm)] if bpm else [], ["it has too few onsets"])
    steady = Stretch(grid, heard.onsets)
    stretches, doubts = [steady] if bpm else find_stretches(heard, grid), []
    gain = np.concatenate([one.fit for one in stretches]).mean() - steady.fit.mean()
    if gain < _CHANGE_GAIN:
        stretches = [steady]
        doubts += ["the tempo may change"] if gain > _CHANGE_GAIN / 2 else []
    fit, main = np.concatenate([one.fit for one in stretches]).mean(), max(stretches, key=lambda one: len(one.onsets))
    if not bpm and (fit < 1 or len(stretches) > _MAX_STRETCHES):
        followed = follow_beats(heard, 60_000 / main.grid.beat_length)
        if followed and _fit(heard, followed) > (fit + _DRIFT_GAIN if len(stretches) <= _MAX_STRETCHES else fit):
            return Timing(followed, ["the tempo drifts, so its beats were followed, and bars were not sought"])
    if fit < _POOR_FIT:
        doubts.append("its onsets do not keep to this tempo")
    halving, doubling = (0, 0) if bpm else chances(heard, main)
    factor = 2 if halving > 0.5 else 0.5 if doubling > 0.5 else 1
    stretches = [replace(one, grid=one.grid._replace(beat_length=factor * one.grid.beat_length)) for one in stretches]
    if _MAY_HALVE < halving <= 0.5 or factor == 0.5:
        doubts.append("the tempo may be half this")
    if _MAY_DOUBLE < doubling <= 0.5 or factor == 2:
        doubts.append("the tempo may be twice this")
    tempos: list[Tempo] = []
    for stretch in stretches:
        downbeat, lead = find_downbeat(heard, stretch)
        tempos += _timing_points(stretch, downbeat, tempos[-1] if tempos else None)
        if lead < _CLEAR_LEAD:
            doubts.append("the downbeat is unclear")
    if len(stretches) > 1:
        doubts.insert(0, "the tempo changes")
    return Timing(tempos, list(dict.fromkeys(doubts)))


def _fit(heard: Heard, tempos: list[Tempo]) -> float:
    pieces = np.split(heard.onsets, np.searchsorted(heard.onsets, [tempo.time for tempo in tempos[1:]]))
    return float(np.concatenate([grid_fit(*pair) for pair in zip(pieces, tempos, strict=True)]).mean())


def _timing_points(stretch: Stretch, downbeat: float, earlier: Tempo | None) -> list[Tempo]:
    """Returns a stretch's timing points. The song's first is the last downbeat before the music.

    A change of tempo falls on a beat, of both tempos if possible, and a further point marks the next downbeat.
    """
    beat, first = stretch.grid.beat_length, stretch.onsets[0]
    if earlier is None:
        return [Tempo(round(downbeat + 4 * beat * math.floor((first + _SLACK_MS - downbeat) / (4 * beat))), beat)]
    numbers = round((first - downbeat) / beat) + np.arange(-4, 5)
    numbers = numbers[downbeat + numbers * beat > earlier.time + _SLACK_MS]
    times = downbeat + numbers * beat
    misses = np.abs((times - earlier.time + earlier.beat_length / 2) % earlier.beat_length - earlier.beat_length / 2)
    costs = np.minimum(misses, _SLACK_MS) + 4 * np.abs(times - first) / beat + 5 * (numbers % 4 > 0)
    start = numbers[costs.argmin()] if len(numbers) else math.ceil((earlier.time + _SLACK_MS - downbeat) / beat)
    return [Tempo(round(downbeat + number * beat), beat) for number in sorted({start, start + -start % 4})]
