"""Finding a constant tempo, and snapping to beats."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, signal

from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Tempo, tempo_at

PLACEHOLDER = Tempo(0, 300)

_SLOWEST = 115  # Estimates lie in the octave above this.
_BEATS_APART = (0.5, 1, 2, 4, 8)
# Divisions of a beat, commonest first, with how many milliseconds away each may claim a time.
_GRIDS = (((4, 3), 12.0), ((8, 6), 7.0), ((16, 12), np.inf))
# The shares of onsets at these places in a beat. The rest are anywhere.
_PLACES = {0: 0.38, 1 / 2: 0.3, 1 / 4: 0.08, 3 / 4: 0.08, 1 / 3: 0.02, 2 / 3: 0.02}
_JITTER_MS, _LAGS = 7.0, np.arange(-30, 57)  # A model of rendered audio lags real maps' timing by 26 ms.


def estimate_bpm(times: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """Returns the tempo in BPM that fits the onset `times`, or None if there are too few.

    Music repeats after 1, 2, 4 and 8 beats more than after 3 or 6, which tells a tempo from its 2/3 and 4/3.
    """
    weights = np.ones(len(times)) if weights is None else weights
    if np.count_nonzero(weights) < 8:
        return None
    train = ndimage.gaussian_filter1d(np.bincount((times - times.min()).round().astype(int), weights), 8.0)
    likeness = signal.correlate(train, train, method="fft")[len(train) - 1 :]
    candidates = _SLOWEST * 2 ** np.linspace(0, 1, 2000, endpoint=False)
    scores = sum(
        np.interp(beats * 60_000 / candidates, np.arange(len(likeness)), likeness, right=0) for beats in _BEATS_APART
    )
    rough = float(candidates[np.argmax(scores)])

    # Over a whole song a small error adds up, so only the exact tempo keeps all onsets in phase.
    band = np.array([0.995, 1.005]) * rough
    fine = np.linspace(band[0], band[1], 2001)
    coherence = sum(
        np.abs(signal.zoom_fft(train - train.mean(), h * band, len(fine), fs=60_000, endpoint=True)) for h in (1, 2, 4)
    )
    best = float(fine[np.argmax(coherence)])
    is_whole = abs(round(best) - best) * len(train) / best < 8  # Rounding moves the last beat by under a frame.
    return float(round(best)) if is_whole else round(best, 3)


def tempo_for(bpm: float, onsets: np.ndarray, weights: np.ndarray | None = None) -> Tempo:
    """Returns a timing point at `bpm` whose offset puts most onsets on beats, and then on half and quarter beats."""
    beat = 60_000 / bpm
    counts = np.bincount((onsets % beat / beat * 400).astype(int) % 400, weights, 400).astype(float)
    near = ndimage.gaussian_filter1d(counts, 5 * 400 / beat, mode="wrap")
    fit = sum(weight * np.roll(near, -shift) for shift, weight in ((0, 1), (200, 0.7), (100, 0.5), (300, 0.5)))
    return Tempo(round((np.argmax(fit) + 0.5) / 400 * beat), beat)


def grid_fit(onsets: np.ndarray, tempo: Tempo) -> np.ndarray:
    """Returns each onset's log-likelihood ratio: under this tempo's beat grid, against a uniformly random time."""
    beats = (onsets - tempo.time) / tempo.beat_length
    misses = ((beats[:, None] - list(_PLACES) + 0.5) % 1 - 0.5) * tempo.beat_length
    densities = np.exp(-0.5 * (misses / _JITTER_MS) ** 2) / (_JITTER_MS * (2 * np.pi) ** 0.5)
    return np.log(densities @ list(_PLACES.values()) * tempo.beat_length + 1 - sum(_PLACES.values()))


def lag_behind(onsets: np.ndarray, tempos: Sequence[Tempo]) -> float:
    """Returns by how many milliseconds the onsets lag the beats of `tempos`.

    A model has the offset of the maps that it learnt from, which need not be that of these timing points.
    """
    if not tempos or len(onsets) < 8:
        return 0.0
    pieces = np.split(onsets, np.searchsorted(onsets, [tempo.time for tempo in tempos[1:]]))
    pairs = [(piece, tempo) for piece, tempo in zip(pieces, tempos, strict=True) if len(piece)]
    fits = [sum(grid_fit(piece - lag, tempo).sum() for piece, tempo in pairs) for lag in _LAGS]
    return float(_LAGS[np.argmax(fits)])


def is_snapped(time: float, tempos: Sequence[Tempo]) -> bool:
    """Returns whether `time` lies on a division of the beat that the game's editor has."""
    tempo = tempo_at(tempos, time + 1)
    steps = (tempo.beat_length / division for division in _GRIDS[-1][0])
    return any(abs((time - tempo.time + step / 2) % step - step / 2) < 0.5 for step in steps)


def snap(time: float, tempos: Sequence[Tempo]) -> float:
    if not tempos:
        return float(time)
    tempo = tempo_at(tempos, time + _GRIDS[0][1])
    for divisions, reach in _GRIDS:
        steps = (tempo.beat_length / division for division in divisions)
        nearest = min(
            (tempo.time + round((time - tempo.time) / step) * step for step in steps), key=lambda t: abs(t - time)
        )
        if abs(nearest - time) <= reach:
            break
    return float(nearest)
