"""Bringing a generated map to the star rating that was asked for, by its spacing and by leaving objects out."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from scipy.ndimage import uniform_filter1d

from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap, HitObject, Tempo, tempo_at
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import CURSOR
from lightning_diffusion.recipes.osufusion.beatmaps.rating import rate
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap

_GAPS_MS = (0, 120, 200, 300, 450, 700, 1200)  # the least time between two objects
_SMALLEST, _LARGEST = 0.3, 3.0  # factors on all distances
_HALVINGS = 5
_MEAN_FRAMES = 500  # four seconds


def at_rating(
    build: Callable[[np.ndarray, float], Beatmap], signal: np.ndarray, wanted: float, tolerance: float
) -> tuple[Beatmap, float, float]:
    """Returns the map, its star rating, and that before any correction. `build` takes a signal and a least gap."""

    tried: list[tuple[Beatmap, float]] = []

    def stars_with(scale: float, gap: float) -> float:
        scaled = signal.copy()
        scaled[CURSOR] = _stretched(signal[CURSOR], scale) if scale > 1 else scale * signal[CURSOR]
        beatmap = build(scaled, gap)
        tried.append((beatmap, rate(write_beatmap(beatmap))[1]))
        return tried[-1][1]

    before = stars_with(1, 0)
    if abs(before - wanted) > tolerance:
        low, high, gap = 1.0, _LARGEST, 0
        if before > wanted:
            gap = next((gap for gap in _GAPS_MS if stars_with(_SMALLEST, gap) <= wanted), _GAPS_MS[-1])
            low, high = _SMALLEST, _LARGEST if gap else 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if stars_with(middle, gap) > wanted else (middle, high)
    return *min(tried, key=lambda one: abs(one[1] - wanted)), before


def _stretched(cursor: np.ndarray, scale: float) -> np.ndarray:
    """Scales a path about its moving mean, and reflects it at the playfield's edges, which keeps its speed."""
    middle = uniform_filter1d(cursor, _MEAN_FRAMES, axis=1, mode="nearest")
    return np.abs((middle + scale * (cursor - middle) - 1) % 4 - 2) - 1


def thinned(objects: Sequence[HitObject], tempos: Sequence[Tempo], gap: float) -> list[HitObject]:
    """Returns objects that are `gap` milliseconds apart, preferring those on downbeats, then beats, then half beats."""

    def weakness(item: HitObject) -> int:
        if not tempos:
            return 0
        tempo = tempo_at(tempos, item.start + 1)
        beats = (item.start - tempo.time) / tempo.beat_length
        return sum(abs(beats / length - round(beats / length)) * length > 0.02 for length in (4, 2, 1, 0.5))

    kept: list[HitObject] = []
    for item in sorted(objects, key=weakness):
        place = bisect(kept, item.start, key=lambda other: other.start)
        is_clear_before = place == 0 or item.start - kept[place - 1].end >= gap
        if is_clear_before and (place == len(kept) or kept[place].start - item.end >= gap):
            kept.insert(place, item)
    # A new combo that was left out passes to the next object.
    combos = dict(zip((item.start for item in objects), accumulate(item.new_combo for item in objects), strict=True))
    numbers = [0, *(combos[item.start] for item in kept)]
    return [replace(item, new_combo=numbers[place + 1] > numbers[place]) for place, item in enumerate(kept)]
