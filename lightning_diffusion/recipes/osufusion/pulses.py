"""Hits and new combos as pulses for the network, where the dataset has toggles. osu-dreamer uses pulses too.

A toggle's state depends on every earlier object, so its expected value is 0 whatever the song does, and a noisy example
teaches nothing about the audio. A pulse's expected value is the chance of an object.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.signal import find_peaks
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.diffusion.flow import Flow, FlowSampling
from lightning_diffusion.diffusion.guidance import GuidableNetwork
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import COMBO, HIT
from lightning_diffusion.recipes.osufusion.objectives import TIMESTEPS

_DEVIATION, _REACH, _MIN_GAP = 2.0, 6, 4  # in frames
_LEAST_CHANCE = 0.1
_THRESHOLD = -0.5  # A pulse that a model doubts is lower than 1.


def as_pulses(signal: Tensor) -> Tensor:
    """Returns (batch, 6, frames) signals with a Gaussian pulse from −1 to 1 in the place of each toggle."""
    channels = list(signal.unbind(1))
    for number in (HIT, COMBO):
        channels[number] = _pulses(functional.pad(channels[number].diff().abs() / 2, (1, 0))).to(signal.dtype)
    return torch.stack(channels, 1)


def _pulses(events: Tensor) -> Tensor:
    shape = (-0.5 * (torch.arange(-_REACH, _REACH + 1, device=events.device) / _DEVIATION) ** 2).exp()
    return 2 * (functional.pad(events, (_REACH, _REACH)).unfold(1, len(shape), 1) * shape).amax(2) - 1


def as_toggles(signal: np.ndarray) -> np.ndarray:
    """Returns a (6, frames) signal with a toggle at each pulse's peak."""
    result = signal.copy()
    for number in (HIT, COMBO):
        peaks, _ = find_peaks(signal[number], height=_THRESHOLD, distance=_MIN_GAP, prominence=0.3)
        toggles = 2 * (np.isin(np.arange(signal.shape[1]), peaks).cumsum() % 2) - 1
        result[number] = np.where(np.isfinite(signal[number]), toggles, np.nan)
    return result


def with_likeliest_hits(flow: Flow, network: GuidableNetwork, noise: Tensor, options: FlowSampling) -> Tensor:
    """Samples a signal whose hits are the likeliest ones, and as many as the model expects.

    One step from pure noise gives the expected signal. The other channels are then inpainted around its highest pulses.
    """
    expected = flow.sample(
        network, noise, replace(options, steps=1, solver="euler", guidance=1.0, guidance_rescale=0.0)
    )[0, HIT]
    chances = (expected.float().cpu().numpy() + 1) / 2
    peaks, found = find_peaks(chances, height=_LEAST_CHANCE, distance=_MIN_GAP)
    count = round(float(np.nan_to_num(chances.sum())) / (_DEVIATION * math.sqrt(2 * math.pi)))
    chosen = np.isin(np.arange(len(chances)), peaks[np.argsort(-found["peak_heights"])[: max(0, count)]])
    hits = _pulses(torch.from_numpy(chosen).to(noise)[None])

    def with_hits(x: Tensor, data: Tensor | float) -> Tensor:
        return torch.cat([(data * hits + (1 - data) * noise[:, HIT])[:, None].to(x), x[:, 1:]], 1)

    return with_hits(
        flow.sample(lambda x, time, guide: network(with_hits(x, time / TIMESTEPS), time, guide), noise, options), 1
    )
