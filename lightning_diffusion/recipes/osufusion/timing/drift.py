"""Following a tempo that is never constant, with librosa's beat tracker."""

import numpy as np
from scipy import ndimage

from lightning_diffusion.recipes.osufusion.audio import RATE
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Tempo
from lightning_diffusion.recipes.osufusion.timing.hearing import STEP_MS, Heard

_STRIDE = 3  # steps in one of the tracker's frames
_TOLERANCE_MS = 15


def follow_beats(heard: Heard, bpm: float) -> list[Tempo]:
    """Tracks the beats, and returns a new timing point wherever the previous one would miss a beat."""
    import librosa

    strength = ndimage.maximum_filter1d(heard.strength, _STRIDE)[::_STRIDE]
    framing = {"onset_envelope": strength, "sr": RATE, "hop_length": round(_STRIDE * STEP_MS * RATE / 1000)}
    local = librosa.feature.tempo(**framing, start_bpm=bpm, std_bpm=0.15, ac_size=6, aggregate=None)
    beats = heard.times[_STRIDE * librosa.beat.beat_track(**framing, bpm=local, trim=False)[1]]
    beats = beats[(beats > heard.onsets[0] - 50) & (beats < heard.onsets[-1] + 50)]
    tempos, start = [], 0
    while start < len(beats) - 1:
        end = start + 1
        while end + 1 < len(beats) and _are_even(beats[start : end + 2]):
            end += 1
        tempos.append(Tempo(round(beats[start]), float(beats[end] - beats[start]) / (end - start)))
        start = end
    return tempos


def _are_even(beats: np.ndarray) -> bool:
    return bool(np.abs(beats - np.linspace(beats[0], beats[-1], len(beats))).max() <= _TOLERANCE_MS)
