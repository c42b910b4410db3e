"""Whether a mapper would write the fitted tempo, half of it or twice it.

Mappers choose the tempo at which half beats are busy and quarter beats less so. The two logistic regressions here were
fitted to their choices for 90 songs; docs/performance.md has the accuracy on others.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from lightning_diffusion.recipes.osufusion.timing.grids import Stretch
from lightning_diffusion.recipes.osufusion.timing.hearing import STEP_MS, Heard, growth, means

_USUAL_BPM, _FAST = 160, 160
_MIDDLE, _TREBLE, _BASS = slice(6, 22), slice(28, None), slice(0, 3)  # of the mel bands
_UNDIVIDED, _WEAK = 0.2, 0.4
_SILENT = -1.3  # Half beats that are weaker still, as a metronome's are, are no further evidence.


class Cues(NamedTuple):
    """What the regressions take. The ratios are logarithmic, and 0 where their two sides are equal."""

    tempo: float  # in octaves above the usual one
    half_beats: float  # their onsets against the beats'
    middle_half_beats: float  # the same in the middle bands, which hi-hats do not reach
    treble_quarter_beats: float  # their onsets against those of beats and half beats
    emptiness: float  # above 0 if every other beat is weak, or if nothing divides the beats of a fast tempo
    held_bass: float  # the autocorrelation of the bass's loudness over half a beat


_HALVING, _HALVING_BIAS = Cues(6.0, 0, -5.6, 0, 4.0, 8.4), -5.1
_DOUBLING, _DOUBLING_BIAS = Cues(-6.5, 2.7, 0, 5.3, 0, 0), 1.4


def chances(heard: Heard, stretch: Stretch) -> tuple[float, float]:
    """Returns the probabilities that a mapper would halve the stretch's tempo, and that they would double it."""
    found = cues_of(heard, stretch)
    halving, doubling = np.dot(_HALVING, found) + _HALVING_BIAS, np.dot(_DOUBLING, found) + _DOUBLING_BIAS
    return float(special.expit(halving)), float(special.expit(doubling))


def cues_of(heard: Heard, stretch: Stretch) -> Cues:
    times, bpm = stretch.divisions(4), 60_000 / stretch.grid.beat_length

    def profile(values: np.ndarray, places: int = 4) -> np.ndarray:
        """Returns the mean of `values` at each quarter beat, from the strongest of the half beats on."""
        found = heard.near(values, times).reshape(-1, places).mean(0)
        return np.roll(found, -2 * found[::2].argmax()) + 0.02 * found.max() + 1e-9

    every, two_beats = profile(heard.strength), profile(heard.energy, 8)
    middle, treble = (profile(growth(heard.loudness[bands])) for bands in (_MIDDLE, _TREBLE))
    emptiness = max(_WEAK * two_beats[0] / two_beats[4], (bpm >= _FAST) * _UNDIVIDED * every[0] / every[2])
    bass = means(heard.loudness[_BASS], times / STEP_MS)
    bass -= ndimage.uniform_filter1d(bass, 32)
    return Cues(
        np.log2(bpm / _USUAL_BPM),
        np.log(every[2] / every[0]),
        max(np.log(middle[2] / middle[0]), _SILENT),
        np.log(treble[1::2].sum() / treble[::2].sum()),
        np.log(emptiness),
        (bass[:, 2:] * bass[:, :-2]).sum() / ((bass**2).sum() + 1e-9),
    )
