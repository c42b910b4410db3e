"""Running a network over a song of any length, a few overlapping windows at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def window_starts(frames: int, window: int) -> list[int]:
    """Returns the first frames of evenly spread windows that overlap by at least a quarter."""
    count = 1 + max(0, math.ceil((frames - window) / max(1, window * 3 // 4)))
    return [round(index * (frames - window) / max(1, count - 1)) for index in range(count)]


def blended(predict: Callable[[Tensor, Tensor], Tensor], x: Tensor, audio: Tensor, window: int, at_once: int) -> Tensor:
    """Returns the prediction for (channels, frames), with each window fading into the next.

    Blending at every step of sampling, not at the end, makes neighbours agree on the toggling channels' state.
    """
    window = min(window, x.shape[1])
    starts, places = window_starts(x.shape[1], window), torch.arange(window, device=x.device)
    fade = torch.minimum(places + 1, window - places).float() ** 2
    total, weight = torch.zeros_like(x), torch.zeros_like(x[0])
    for first in range(0, len(starts), at_once):
        spans = [slice(start, start + window) for start in starts[first : first + at_once]]
        inputs = (torch.stack([whole[:, span] for span in spans]).to(x.device) for whole in (x, audio))
        for span, prediction in zip(spans, predict(*inputs), strict=True):
            total[:, span] += fade * prediction
            weight[span] += fade
    return total / weight
