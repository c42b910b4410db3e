"""A map as six signals from −1 to 1, with a value for each frame of the spectrogram."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from lightning_diffusion.recipes.osufusion.audio import FRAME_MS
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import CENTRE, FIELD, HitObject

CHANNELS = ("hit", "sustain", "slider", "combo", "cursor x", "cursor y")
HIT, SUSTAIN, SLIDER, COMBO = range(4)
CURSOR = slice(4, 6)


def encode(objects: Sequence[HitObject], frames: int) -> np.ndarray:
    """Returns the objects' signals as float64 (6, frames). Where objects overlap, the cursor follows the later one."""
    times, signal = np.arange(frames) * FRAME_MS, np.zeros((6, frames))

    def span(start: float, end: float) -> slice:
        return slice(*np.searchsorted(times, [start, end]))

    def toggles(starts: Iterable[float]) -> np.ndarray:
        """Returns a 0/1 signal that flips at each start. Starts that share a frame count once, or they would cancel."""
        return np.isin(np.arange(frames), np.searchsorted(times, list(starts))).cumsum() % 2

    signal[HIT] = toggles(item.start for item in objects)
    signal[COMBO] = toggles(item.start for item in objects if item.new_combo)
    cursor = np.tile(objects[0].position if objects else CENTRE, (frames, 1)).astype(float)
    for item, following in zip(objects, [*objects[1:], None], strict=False):
        end = max(item.start, math.floor(item.end + 1e-6)) if item.kind == "slider" else item.end
        signal[SUSTAIN, span(item.start, end)] = 1
        if item.kind == "slider":
            signal[SLIDER, span(item.start, item.start + (end - item.start) / item.slides)] = 1

        arrival = following.start if following else math.inf
        held, moving = span(item.start, min(end, arrival)), span(end, arrival)
        cursor[held] = item.positions(times[held])
        if end < arrival:
            last = item.positions(np.array([item.end]))[0]
            goal = np.array(following.position) if following else last
            cursor[moving] = last + (goal - last) * ((times[moving] - end) / (arrival - end))[:, None]
    signal[CURSOR] = (cursor / FIELD).T
    return 2 * signal - 1
