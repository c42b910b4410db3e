"""Which beat begins a bar of four."""

import numpy as np
from scipy import ndimage

from lightning_diffusion.recipes.osufusion.timing.grids import Stretch
from lightning_diffusion.recipes.osufusion.timing.hearing import CHROMA_STEP_MS, STEP_MS, Heard, growth, means

_SLOTS = 8  # half beats in a bar
_MAX_VOTE, _OPENING_VOTE = 5, 2.5
_ATTACK_MS = 15  # by which the loudness starts to rise before an onset


def find_downbeat(heard: Heard, stretch: Stretch) -> tuple[float, float]:
    """Returns the time of a downbeat, and its lead in votes over the next best choice.

    Each cue votes for a half beat with its z-score there, within a limit, so that no single habit of a song decides.
    """
    times = stretch.divisions(2)
    bass = heard.near(heard.bass, times)
    struck = bass > 0.35 * np.percentile(bass, 90)
    before = np.convolve(struck, np.ones(6))[: len(times)] - struck
    after = np.convolve(struck, np.ones(3))[2:] - struck
    chroma = means(heard.chroma, times / CHROMA_STEP_MS)
    chroma /= np.linalg.norm(chroma, axis=0) + 1e-9
    cues = [
        heard.near(heard.strength, times),
        heard.near(growth(heard.loudness[:2]), times),  # A kick drum or a bass note.
        _novelty(chroma, _SLOTS // 2),  # The harmony changes within a bar,
        _peaks(_novelty(chroma, _SLOTS), _SLOTS // 2),  # or from one bar to the next.
        _peaks(_novelty(means(heard.loudness, (times - _ATTACK_MS) / STEP_MS), _SLOTS), _SLOTS) ** 0.5,  # A section.
        struck & (after == 0),  # A long note.
        struck & (before == 0),  # An entry after a rest.
    ]
    bars = np.array(cues, float).reshape(len(cues), -1, _SLOTS)
    scores = (bars.mean(1) - bars.mean((1, 2))[:, None]) / (bars.std((1, 2))[:, None] + 1e-9) * bars.shape[1] ** 0.5
    votes = np.array([0.5, 0.75, 1, 1, 1, 1, 1]) @ (_MAX_VOTE * np.tanh(scores / _MAX_VOTE))
    votes[np.abs(times - stretch.onsets[0]).argmin() % _SLOTS] += _OPENING_VOTE
    second, best = np.argsort(votes)[-2:]
    return float(times[best]), float(votes[best] - votes[second])


def _peaks(values: np.ndarray, reach: int) -> np.ndarray:
    return np.where(values == ndimage.maximum_filter1d(values, 2 * reach + 1), values, 0)


def _novelty(values: np.ndarray, width: int) -> np.ndarray:
    """Returns for each column the squared distance between the sums of `width` columns from it on and before it."""
    sums, count = np.pad(values, ((0, 0), (width + 1, width)), "edge").cumsum(1), values.shape[1]
    return ((sums[:, 2 * width :][:, :count] - 2 * sums[:, width:][:, :count] + sums[:, :count]) ** 2).sum(0)
