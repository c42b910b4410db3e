"""Decoding signals, whether ground truth or generated, into hit objects."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter

from lightning_diffusion.recipes.osufusion.audio import FRAME_MS
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import FIELD, HitObject, Tempo, tempo_at
from lightning_diffusion.recipes.osufusion.beatmaps.curves import Curve
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import COMBO, CURSOR, HIT, SLIDER, SUSTAIN
from lightning_diffusion.recipes.osufusion.beatmaps.fitting import fit_path
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import snap

_TOLERANCE = 2  # frames by which the other channels may miss an onset
_MIN_HOLD = 4  # frames
_MAX_BLUR = 4  # frames
_MIN_SPIN_MS = 200
_MIN_JUMP = 0.7  # as a fraction of the distance between the two states


def onset_times(signal: np.ndarray) -> np.ndarray:
    return _time(_onsets(signal[HIT]))


def decode(signal: np.ndarray, tempos: Sequence[Tempo] = (), lag: float = 0.0) -> list[HitObject]:
    """Returns the signal's hit objects, none of which overlaps the next.

    `lag` is subtracted from all times. With `tempos`, starts and ends then snap to the beat grid.
    """
    states = {channel: _states(signal[channel]) for channel in (SUSTAIN, SLIDER, COMBO)}
    cursor = (signal[CURSOR].T.astype(float) + 1) / 2 * FIELD
    onsets = _onsets(signal[HIT])
    jitter = float(np.median(np.abs(np.diff(cursor, 2, axis=0)))) if len(cursor) > 2 else 0.0
    combos = _nearest(onsets, _changes(states[COMBO])).keys()
    holds, first_slides = (_run_lengths(states[channel], onsets) for channel in (SUSTAIN, SLIDER))
    starts = [max(0.0, snap(time - lag, tempos)) for time in _time(onsets).tolist()]

    objects: list[HitObject] = []
    for index, (frame, start) in enumerate(zip(onsets.tolist(), starts, strict=True)):
        following = starts[index + 1] if index + 1 < len(starts) else np.inf
        if following - start < 2:  # Snapping has merged two onsets.
            continue
        hold, slide, new_combo = holds[index], first_slides[index], index in combos
        head = np.clip(_corner(cursor, frame), 0, FIELD).round()
        end = snap(float(_time(frame + hold)) - lag, tempos)
        if end > following - FRAME_MS:
            end = following - (tempo_at(tempos, start).beat_length / 4 if tempos else FRAME_MS)
        if hold < _MIN_HOLD or 0 < slide < _MIN_HOLD or end - start < (FRAME_MS if slide else _MIN_SPIN_MS):
            objects.append(HitObject("circle", start, start, tuple(head), new_combo))
        elif not slide:
            objects.append(HitObject("spinner", start, end, new_combo=new_combo))
        else:
            slides = max(1, round(hold / slide))
            last = frame + (hold if slides == 1 else slide)
            path = np.array([*cursor[frame:last], _corner(cursor, last)])
            segments = [("B", fit_path(np.array([head, *_steadied(path, jitter)])))]
            objects.append(
                HitObject("slider", start, end, tuple(head), new_combo, segments, Curve(segments).length, slides)
            )
    return objects


def _time(frames: np.ndarray) -> np.ndarray:
    """Converts frames to milliseconds. A change shows in the next frame, so on average it came half a frame earlier."""
    return (frames - 0.5) * FRAME_MS


def _states(channel: np.ndarray) -> np.ndarray:
    """Thresholds a channel into on and off, and removes runs of one or two frames, which are faster than any map."""
    return median_filter(channel > 0, 5, mode="mirror")


def _changes(states: np.ndarray) -> np.ndarray:
    return np.flatnonzero(states[1:] != states[:-1]) + 1


def _onsets(hit: np.ndarray) -> np.ndarray:
    """Returns the frames at which the hit channel toggles sharply.

    A true toggle takes one frame, whereas a model that finds itself in the wrong state between objects drifts across.
    """
    changes, padded = _changes(_states(hit)), np.pad(hit, 3, "edge")
    jumps = sum(padded[changes + 3 + k] - padded[changes + k] for k in range(3)) / 3
    return changes[np.abs(jumps) > _MIN_JUMP * 2 * min(1, float(np.median(np.abs(hit))))]


def _nearest(onsets: np.ndarray, frames: np.ndarray) -> dict[int, int]:
    """Returns those of `frames` that are close to an onset, keyed by that onset's index."""
    if not len(onsets):
        return {}
    numbers = np.searchsorted((onsets[1:] + onsets[:-1]) / 2, frames)
    close = np.abs(onsets[numbers] - frames) <= _TOLERANCE
    return dict(zip(numbers[close].tolist(), frames[close].tolist(), strict=True))


def _run_lengths(states: np.ndarray, onsets: np.ndarray) -> list[int]:
    """Returns, for each onset, the length of the run that starts at it or continues through it, up to the next."""
    edges = _changes(np.pad(states, 1)) - 1
    begins, lengths = _nearest(onsets, edges[::2]), []
    for number, (onset, following) in enumerate(zip(onsets, [*onsets[1:], len(states)], strict=False)):
        begin = begins.get(number, onset)
        left = edges[np.searchsorted(edges, begin, "right")] - begin if states[begin] else 0
        lengths.append(int(min(left, following - onset)) if number in begins or left >= _MIN_HOLD + _TOLERANCE else 0)
    return lengths


def _steadied(path: np.ndarray, jitter: float) -> np.ndarray:
    """Smooths the path if the cursor jitters, as a model's may and a real one does not, lest the fit zigzag."""
    if jitter < 1:
        return path
    line = np.linspace(path[0], path[-1], len(path))  # Subtracted first, so that the ends are not pulled inwards.
    return line + gaussian_filter1d(path - line, min(jitter, _MAX_BLUR), axis=0)


def _corner(cursor: np.ndarray, frame: int) -> np.ndarray:
    """Returns where the cursor turned just before `frame`, which is where its lines in and out come closest."""
    before, last, first, after = cursor[np.clip(np.arange(frame - 2, frame + 2), 0, len(cursor) - 1)]
    inward, outward = last - before, after - first
    gap, closing = first - outward - last, inward - outward
    # The added constants make this tend to the middle on a straight line.
    moment = np.clip((gap @ closing + 0.5) / (closing @ closing + 1), 0, 1)
    return (last + moment * inward + first - (1 - moment) * outward) / 2
