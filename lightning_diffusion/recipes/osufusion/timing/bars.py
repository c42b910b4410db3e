"""Which pulse is the beat, and which beat begins a bar of four."""

import numpy as np

from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Tempo
from lightning_diffusion.recipes.osufusion.timing.grids import Stretch
from lightning_diffusion.recipes.osufusion.timing.hearing import CHROMA_STEP_MS, STEP_MS, Heard

_SLOTS = 8  # half beats in a bar
_FAST, _UNDIVIDED, _WEAK = 160, 0.2, 0.4
_MAX_VOTE, _OPENING_VOTE = 5, 2.5


def doubling(heard: Heard, stretch: Stretch) -> float:
    """Returns the evidence that the fitted tempo is twice the true one. Above 1, that is likelier than not.

    The cues are that every other beat is weak, or that the tempo is fast and nothing divides its beats.
    """
    times = _half_beats(stretch.grid, stretch)
    places = heard.near(heard.energy, times).reshape(-1, 4).mean(0) + 1e-9
    weak = np.roll(places, 2)[places.argmax()] / places.max()
    halves = heard.near(heard.strength, times).reshape(-1, 2).mean(0) + 1e-9
    is_fast = 60_000 / stretch.grid.beat_length >= _FAST
    return float(max(_WEAK / weak, is_fast * _UNDIVIDED * halves.max() / halves.min()))


def find_downbeat(heard: Heard, stretch: Stretch) -> tuple[float, float]:
    """Returns the time of a downbeat, and its lead in votes over the next best choice.

    Each cue votes for a half beat with its z-score there, within a limit, so that no single habit of a song decides.
    """
    times = _half_beats(stretch.grid, stretch)
    bass = heard.near(heard.bass, times)
    struck = bass > 0.35 * np.percentile(bass, 90)
    before = np.convolve(struck, np.ones(6))[: len(times)] - struck
    after = np.convolve(struck, np.ones(3))[2:] - struck
    chroma = _means(heard.chroma, times / CHROMA_STEP_MS)
    cues = [
        heard.near(heard.strength, times),
        bass,
        _novelty(chroma / (np.linalg.norm(chroma, axis=0) + 1e-9), _SLOTS // 2),  # The harmony changes.
        _novelty(_means(heard.loudness, times / STEP_MS), _SLOTS),  # A section begins.
        struck & (after == 0),  # A long note.
        struck & (before == 0),  # An entry after a rest.
    ]
    bars = np.array(cues, float).reshape(len(cues), -1, _SLOTS)
    scores = (bars.mean(1) - bars.mean((1, 2))[:, None]) / (bars.std((1, 2))[:, None] + 1e-9) * bars.shape[1] ** 0.5
    votes = np.array([0.5, 0.5, 1.5, 1, 1, 1]) @ (_MAX_VOTE * np.tanh(scores / _MAX_VOTE))
    votes[np.abs(times - stretch.onsets[0]).argmin() % _SLOTS] += _OPENING_VOTE
    second, best = np.argsort(votes)[-2:]
    return float(times[best]), float(votes[best] - votes[second])


def _half_beats(grid: Tempo, stretch: Stretch) -> np.ndarray:
    """Returns the times of the stretch's half beats, for a whole number of bars."""
    step = grid.beat_length / 2
    first, last = np.round((stretch.onsets[[0, -1]] - grid.time) / step)
    return grid.time + step * (first + np.arange(max(1, (last - first + 1) // _SLOTS) * _SLOTS))


def _means(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Returns the mean of the columns of `values` from each of `places` to the next."""
    edges = np.append(places, 2 * places[-1] - places[-2]).round().astype(int).clip(0, values.shape[1])
    sums = np.pad(values.cumsum(1, float), ((0, 0), (1, 0)))
    return np.diff(sums[:, edges]) / np.diff(edges).clip(1)


def _novelty(values: np.ndarray, width: int) -> np.ndarray:
    """Returns for each column the squared distance between the sums of `width` columns from it on and before it."""
    sums, count = np.pad(values, ((0, 0), (width + 1, width)), "edge").cumsum(1), values.shape[1]
    return ((sums[:, 2 * width :][:, :count] - 2 * sums[:, width:][:, :count] + sums[:, :count]) ** 2).sum(0)
