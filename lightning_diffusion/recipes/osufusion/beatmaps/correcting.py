"""Bringing a generated map to the star rating that was asked for, by its spacing and by leaving objects out."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap, HitObject, Tempo, tempo_at
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import CURSOR
from lightning_diffusion.recipes.osufusion.beatmaps.rating import rate
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap

# Ever stronger corrections: the factor on all distances, and the least milliseconds between two objects.
_EASIER = ((0.85, 0), (0.7, 0), (0.7, 120), (0.55, 150), (0.55, 240), (0.45, 300), (0.4, 450), (0.3, 700), (0.2, 1200))
_HARDER = ((1.25, 0), (1.6, 0), (2.2, 0), (3, 0))


def at_rating(
    build: Callable[[np.ndarray, float], Beatmap], signal: np.ndarray, wanted: float, tolerance: float
) -> tuple[Beatmap, float, float]:
    """Returns the map, its star rating, and that before any correction. `build` takes a signal and a least gap."""

    def rated(scale: float, gap: float) -> tuple[Beatmap, float]:
        scaled = signal.copy()
        if scale != 1:
            scaled[CURSOR] = np.tanh(scale * signal[CURSOR]) if scale > 1 else scale * signal[CURSOR]
        beatmap = build(scaled, gap)
        return beatmap, rate(write_beatmap(beatmap))[1]

    best, before = rated(1, 0)
    stars = before
    if abs(before - wanted) > tolerance:
        for correction in _EASIER if before > wanted else _HARDER:
            beatmap, found = rated(*correction)
            if abs(found - wanted) < abs(stars - wanted):
                best, stars = beatmap, found
            if (found > wanted) != (before > wanted):
                break
    return best, stars, before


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
