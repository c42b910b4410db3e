"""Hits and new combos as pulses for the network, where the dataset has toggles. osu-dreamer uses pulses too.

A toggle's state depends on every earlier object, so its expected value is 0 whatever the song does, and a noisy example
teaches nothing about the audio. A pulse's expected value is the chance of an object.
"""

import numpy as np
import torch
from scipy.signal import find_peaks
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.recipes.osufusion.beatmaps.encoding import COMBO, HIT

_DEVIATION, _REACH, _MIN_GAP = 2.0, 6, 4  # in frames
_THRESHOLD = -0.5  # A pulse that a model doubts is lower than 1.


def as_pulses(signal: Tensor) -> Tensor:
    """Returns (batch, 6, frames) signals with a Gaussian pulse from −1 to 1 in the place of each toggle."""
    channels = list(signal.unbind(1))
    offsets = torch.arange(-_REACH, _REACH + 1, device=signal.device)
    shape = (-0.5 * (offsets / _DEVIATION) ** 2).exp()
    for number in (HIT, COMBO):
        changes = functional.pad(channels[number].diff().abs() / 2, (1 + _REACH, _REACH))
        channels[number] = (2 * (changes.unfold(1, len(shape), 1) * shape).amax(2) - 1).to(signal.dtype)
    return torch.stack(channels, 1)


def as_toggles(signal: np.ndarray) -> np.ndarray:
    """Returns a (6, frames) signal with a toggle at each pulse's peak."""
    result = signal.copy()
    for number in (HIT, COMBO):
        peaks, _ = find_peaks(signal[number], height=_THRESHOLD, distance=_MIN_GAP, prominence=0.3)
        toggles = 2 * (np.isin(np.arange(signal.shape[1]), peaks).cumsum() % 2) - 1
        result[number] = np.where(np.isfinite(signal[number]), toggles, np.nan)
    return result
