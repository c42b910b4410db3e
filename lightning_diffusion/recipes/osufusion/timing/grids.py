"""Stretches of constant tempo among a song's onsets."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Tempo
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import estimate_bpm, grid_fit, tempo_for
from lightning_diffusion.recipes.osufusion.timing.hearing import Heard

_WINDOW_MS, _MAX_GRIDS = 8000, 8
_SHORTEST_MS = 6000  # A drum fill can fit another tempo for a bar or two.
_MIN_GAIN = 15  # the gain in log-likelihood that justifies another tempo
_GOOD_FIT = 0.5  # as the mean of `grid_fit` over the onsets
_CROSS_RHYTHMS = np.array([1 / 2, 2 / 3, 3 / 4, 4 / 3, 3 / 2, 2])


@dataclass(frozen=True)
class Stretch:
    grid: Tempo  # Its time is that of any beat or half beat.
    onsets: np.ndarray

    @property
    def fit(self) -> np.ndarray:
        return grid_fit(self.onsets, self.grid)

    def divisions(self, per_beat: int) -> np.ndarray:
        """Returns the times of that division of the beat, from a half beat on and for a whole number of bars."""
        half = self.grid.beat_length / 2
        first, last = np.round((self.onsets[[0, -1]] - self.grid.time) / half)
        bars = max(1, (last - first + 1) // 8)
        return self.grid.time + half * (first + np.arange(bars * 4 * per_beat) * 2 / per_beat)


def grid_of(heard: Heard, onsets: np.ndarray, bpm: float | None = None) -> Tempo | None:
    if not len(onsets):
        return None
    steps = slice(*np.searchsorted(heard.times, [onsets[0] - 20, onsets[-1] + 20]))
    bpm = bpm or (estimate_bpm(heard.times[steps], heard.strength[steps]) if len(onsets) >= 6 else None)
    return tempo_for(bpm, onsets, heard.near(heard.strength, onsets)) if bpm else None


def find_stretches(heard: Heard, whole: Tempo) -> list[Stretch]:
    """Returns the stretches of constant tempo. Others take over from that of the `whole` song where far likelier."""
    onsets = heard.onsets
    starts = np.arange(onsets[0], onsets[-1] - _WINDOW_MS / 2, _WINDOW_MS / 2)
    windows = (onsets[slice(*np.searchsorted(onsets, [start, start + _WINDOW_MS]))] for start in starts)
    rivals = [grid for window in windows if (grid := grid_of(heard, window))]
    grids, owners, fit = [whole], np.zeros(len(onsets), int), grid_fit(onsets, whole)
    while rivals and len(grids) < _MAX_GRIDS:
        gains = [_best_run(grid_fit(onsets, rival) - fit)[0] for rival in rivals]
        if max(gains) < _MIN_GAIN / 2:
            break
        rivals = [rival for gain, rival in sorted(zip(gains, rivals, strict=True)) if gain >= _MIN_GAIN / 2]
        rival = rivals.pop()
        for _ in range(4):  # A better tempo holds for longer, which makes it better still.
            rival = grid_of(heard, onsets[_best_run(grid_fit(onsets, rival) - fit)[1]]) or rival
        gain, run = _best_run(grid_fit(onsets, rival) - fit)
        is_long = gain >= _MIN_GAIN and np.ptp(onsets[run]) >= _SHORTEST_MS
        is_clear = is_long and grid_fit(onsets[run], rival).mean() > _GOOD_FIT
        if is_clear and not _is_syncopation(rival, onsets[run], grids[np.bincount(owners[run]).argmax()]):
            owners[run], fit[run] = len(grids), grid_fit(onsets[run], rival)
            grids.append(rival)
    return _refitted(heard, grids, owners)


def _best_run(gains: np.ndarray) -> tuple[float, slice]:
    """Returns the sum and the slice of the consecutive values with the largest sum."""
    sums = np.concatenate([[0], gains.cumsum()])
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    start = int(np.argmin(sums[: end + 1]))
    return float(sums[end] - sums[start]), slice(start, end)


def _is_syncopation(rival: Tempo, onsets: np.ndarray, usual: Tempo) -> bool:
    """Returns whether the `rival` tempo is only a cross-rhythm of the `usual` one.

    Dotted notes, triplets and accents off the beat all look like another grid, but still lie on the usual one.
    """
    is_related = np.abs(rival.beat_length / usual.beat_length / np.append(_CROSS_RHYTHMS, 1) - 1).min() < 0.005
    return bool(is_related and (grid_fit(onsets, usual) > -1).mean() > 0.7)


def _refitted(heard: Heard, grids: list[Tempo], owners: np.ndarray) -> list[Stretch]:
    stretches: list[Stretch] = []
    for owner, places in groupby(range(len(owners)), owners.__getitem__):
        onsets = heard.onsets[list(places)]
        fits = [Stretch(grid, onsets) for grid in (grids[owner], len(grids) > 1 and grid_of(heard, onsets)) if grid]
        best = max(fits, key=lambda one: one.fit.sum() + _MIN_GAIN / 3 * (one.grid is grids[owner]))
        if stretches and best.fit.sum() - grid_fit(onsets, stretches[-1].grid).sum() < _MIN_GAIN / 2:
            stretches[-1] = Stretch(stretches[-1].grid, np.concatenate([stretches[-1].onsets, onsets]))
        elif (
            len(stretches) == 1 and (stretches[0].fit - grid_fit(stretches[0].onsets, best.grid)).sum() < _MIN_GAIN / 2
        ):
            stretches[0] = Stretch(best.grid, np.concatenate([stretches[0].onsets, onsets]))
        else:
            stretches.append(best)
    return stretches
