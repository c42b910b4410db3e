"""Tidying decoded objects so that a mapper can edit them: snapped ends, few slider velocities, and all on screen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lightning_diffusion.recipes.osufusion.audio import FRAME_MS
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import (
    FIELD,
    MAX_VELOCITY,
    MIN_VELOCITY,
    Beatmap,
    HitObject,
    Tempo,
    tempo_at,
)
from lightning_diffusion.recipes.osufusion.beatmaps.curves import Curve
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import is_snapped

MIN_SPIN_MS = 600
SCREEN = np.array([(-64, -56), (576, 424)])  # the corners of a 4:3 screen, in the playfield's pixels

_MAX_VELOCITIES = 6
_MIN_BREAK_MS, _BREAK_DELAY_MS = 5000, 200


def polished(beatmap: Beatmap, snapped: bool) -> Beatmap:
    """Returns the map with its objects tidied, and with a slider multiplier and breaks.

    Objects before the first timing point are left out, since they would move it in this difficulty alone.
    """
    tempos = beatmap.tempos
    objects = [item for item in beatmap.objects if round(item.start) >= tempos[0].time]
    if snapped:
        objects = [item for item in objects if is_snapped(item.start, tempos)]
        limits = [*(item.start for item in objects[1:]), np.inf]
        objects = [_with_snapped_ends(item, limit, tempos) for item, limit in zip(objects, limits, strict=False)]
    objects = [
        _circle(item) if item.kind == "spinner" and item.end - item.start < MIN_SPIN_MS else item for item in objects
    ]
    multiplier, velocities = _velocities([item for item in objects if item.kind == "slider"], tempos)
    radius = 54.4 - 4.48 * beatmap.settings.cs
    bounds = np.array([np.ceil(SCREEN[0] + radius), np.floor(SCREEN[1] - radius)])
    objects = [_placed(item, tempos, multiplier, velocities, bounds) for item in objects]
    return replace(beatmap, objects=objects, multiplier=multiplier, breaks=list(_breaks(objects, beatmap.settings.ar)))


def _circle(item: HitObject) -> HitObject:
    return HitObject("circle", item.start, item.start, item.position, item.new_combo)


def _with_snapped_ends(item: HitObject, limit: float, tempos: Sequence[Tempo]) -> HitObject:
    """Snaps the object's end and every reversal with the nearest slide duration that can, or else returns a circle."""
    if item.kind == "circle":
        return item
    wanted, beat = (item.end - item.start) / item.slides, tempo_at(tempos, item.start).beat_length
    steps = [(beat / part, cost) for part, cost in ((4, 0), (3, 2), (8, 6), (6, 8), (16, 14), (12, 16))]
    spans = sorted(
        (abs(span - wanted) + cost, span)
        for step, cost in steps
        for span in step * (round(wanted / step) + np.arange(-2, 2))
        if span >= FRAME_MS
    )
    preferred = spans[:1] if item.slides > 1 else []
    for _, span in [*preferred, (0, wanted), *spans]:
        ends = item.start + span * np.arange(1, item.slides + 1)
        if ends[-1] <= limit - FRAME_MS and all(is_snapped(end, tempos) for end in ends):
            return replace(item, end=float(ends[-1]))
    return _circle(item)


def _unit_length(slider: HitObject, tempos: Sequence[Tempo]) -> float:
    """Returns the length that the slider would have at 100 pixels a beat."""
    return 100 * (slider.end - slider.start) / slider.slides / tempo_at(tempos, round(slider.start)).beat_length


def _velocities(sliders: Sequence[HitObject], tempos: Sequence[Tempo]) -> tuple[float, np.ndarray]:
    """Returns a map's `SliderMultiplier`, and the few slider velocities that its timing points will use.

    Each velocity is chosen to fit the most sliders that the earlier ones do not fit.
    """
    if not sliders:
        return 1.4, np.ones(1)
    lengths, units = np.array([(item.length, _unit_length(item, tempos)) for item in sliders]).T
    frames = np.array([(item.end - item.start) / item.slides / FRAME_MS for item in sliders])
    wanted, slack = (lengths / units).clip(0.04, 36), (2 + lengths * (0.05 + 0.5 / frames)) / units
    choices = np.geomspace(wanted.min(), wanted.max(), 200)
    suits, left, chosen = np.abs(choices[:, None] - wanted) <= slack, np.ones(len(sliders), bool), list[float]()
    while len(chosen) < _MAX_VELOCITIES:
        group = left & suits[(suits & left).sum(1).argmax()]
        if chosen and group.sum() < max(2, 0.02 * len(sliders)):
            break
        chosen.append(float(np.median(wanted[group] if group.any() else wanted)))
        left &= ~group
    multiplier = min(max(round(chosen[0], 2), 0.4), 3.6)
    return multiplier, np.unique((np.array(chosen) / multiplier).round(2).clip(MIN_VELOCITY, MAX_VELOCITY))


def _placed(
    item: HitObject, tempos: Sequence[Tempo], multiplier: float, velocities: np.ndarray, bounds: np.ndarray
) -> HitObject:
    """Moves the object onto the screen. A slider keeps its shape, scaled to the nearest velocity at which it fits."""
    heads = np.array([np.maximum(bounds[0], 0), np.minimum(bounds[1], FIELD)])
    if item.kind != "slider":
        return replace(item, position=tuple(np.clip(item.position, *heads)))
    ((kind, anchors),), unit = item.segments, multiplier * _unit_length(item, tempos)
    if item.length < 1:
        return _circle(item)
    for velocity in sorted(velocities.tolist(), key=lambda velocity: abs(np.log(velocity * unit / item.length))):
        shape = ((anchors - anchors[0]) * velocity * unit / item.length).round()
        path = Curve([(kind, shape)], velocity * unit).at(np.linspace(0, 1, 200))
        low, high = (
            np.maximum(np.ceil(bounds[0] - path.min(0)), heads[0]),
            np.minimum(np.floor(bounds[1] - path.max(0)), heads[1]),
        )
        if shape.any() and (low <= high).all():
            head = np.clip(item.position, low, high)
            return replace(
                item, position=tuple(head), segments=[(kind, shape + head)], length=velocity * unit, velocity=velocity
            )
    return _circle(item)


def _breaks(objects: Sequence[HitObject], approach_rate: float) -> Iterator[tuple[int, int]]:
    """Yields the start and end of a break for each long rest. A break ends when the next object appears."""
    approach = 1200 + (5 - approach_rate) * (120 if approach_rate < 5 else 150)
    for before, after in pairwise(objects):
        if after.start - before.end >= _MIN_BREAK_MS:
            yield round(before.end + _BREAK_DELAY_MS), round(after.start - approach)
