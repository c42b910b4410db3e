"""The audio features from which timing is estimated: onsets, loudness in bands, and chroma."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lightning_diffusion.recipes.osufusion.audio import RATE

_HOP, _CHROMA_HOP = 88, 704
STEP_MS, CHROMA_STEP_MS = 1000 * _HOP / RATE, 1000 * _CHROMA_HOP / RATE

_PIECE, _MARGIN = 2048 * _CHROMA_HOP, 4 * _CHROMA_HOP  # samples
_EARLY_MS = 2  # by which the strength peaks before a click


@dataclass(frozen=True)
class Heard:
    loudness: np.ndarray  # (bands, steps)
    strength: np.ndarray  # of onsets, at each step
    bass: np.ndarray  # the same for low sounds
    energy: np.ndarray  # the same in amplitude, in which a hi-hat counts for little
    chroma: np.ndarray
    onsets: np.ndarray  # in milliseconds

    @property
    def times(self) -> np.ndarray:
        return np.arange(len(self.strength)) * STEP_MS + _EARLY_MS

    def near(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns the largest of `values` within a few steps of each time."""
        return np.interp(times, self.times, ndimage.maximum_filter1d(values, 5), 0, 0)


def hear(samples: np.ndarray) -> Heard:
    import librosa

    bands, chroma = [], []
    for start in range(0, len(samples), _PIECE):  # Pieces bound the memory.
        lead = min(start, _MARGIN)
        piece = samples[start - lead : start + _PIECE + _MARGIN]
        mel = librosa.feature.melspectrogram(y=piece, sr=RATE, n_fft=512, hop_length=_HOP, n_mels=40, power=1)
        notes = librosa.feature.chroma_stft(y=piece, sr=RATE, n_fft=4096, hop_length=_CHROMA_HOP, tuning=0, norm=None)
        bands.append(mel[:, lead // _HOP :][:, : _PIECE // _HOP])
        chroma.append(notes[:, lead // _CHROMA_HOP :][:, : _PIECE // _CHROMA_HOP])
    mel = np.hstack(bands)
    loudness = np.log1p(3 * mel / max(np.percentile(mel, 95), 1e-3 * mel.max()))
    strength = growth(loudness)
    strength = np.maximum(strength - ndimage.median_filter(strength, 101), 0)
    rise = 0.1 * float(np.percentile(strength, 99.5))
    peaks = librosa.util.peak_pick(strength, pre_max=8, post_max=8, pre_avg=25, post_avg=25, delta=rise, wait=8)
    peaks = peaks[strength[peaks] > 0.02 * strength.max()]
    return Heard(
        loudness, strength, growth(mel[:6]), growth(mel), np.sqrt(np.hstack(chroma)), peaks * STEP_MS + _EARLY_MS
    )


def growth(bands: np.ndarray) -> np.ndarray:
    """Returns by how much the bands have risen at each step, in sum."""
    return np.pad(np.maximum(bands[:, 2:] - bands[:, :-2], 0).sum(0), (2, 0))


def means(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Returns the mean of the columns of `values` from each of `places` to the next."""
    edges = np.append(places, 2 * places[-1] - places[-2]).round().astype(int).clip(0, values.shape[1])
    sums = np.pad(values.cumsum(1, float), ((0, 0), (1, 0)))
    return np.diff(sums[:, edges]) / np.diff(edges).clip(1)
