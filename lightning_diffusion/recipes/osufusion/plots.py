"""Plotting a song's spectrogram and signals."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from lightning_diffusion.files.images import to_array
from lightning_diffusion.recipes.osufusion.audio import BINS, FRAME_MS
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import CHANNELS

PLOT_FRAMES = 1200

_LABELS, _ROW, _TITLE = 56, 26, 14
_COLOURS = ("#c2255c", "#adb5bd")


def plot(title: str, features: np.ndarray, signals: Sequence[np.ndarray], first: int = 0) -> Tensor:
    """Returns a uint8 plot of the middle frames, since songs often begin without objects.

    `first` is an excerpt's first frame in its song. A second signal, the ground truth, is drawn behind in grey.
    """
    start = max(0, (features.shape[1] - PLOT_FRAMES) // 2)
    image = Image.new("RGB", (_LABELS + PLOT_FRAMES, _TITLE + BINS + len(CHANNELS) * _ROW), "white")
    draw, shown = ImageDraw.Draw(image), slice(start, start + PLOT_FRAMES)
    seconds = [(first + frame) * FRAME_MS / 1000 for frame in (start, min(shown.stop, features.shape[1]))]
    draw.text((2, 1), f"{title}, {seconds[0]:.1f} to {seconds[1]:.1f} s", "black")
    loudness = np.interp(features[::-1, shown], (-7, 2), (255, 0)).astype(np.uint8)
    image.paste(Image.fromarray(loudness), (_LABELS, _TITLE))
    for row, name in enumerate(CHANNELS):
        middle = _TITLE + BINS + (row + 0.5) * _ROW
        draw.text((2, middle - 6), name, "black")
        for signal, colour in reversed([*zip(signals, _COLOURS, strict=False)]):
            heights = middle - np.nan_to_num(signal[row, shown]).clip(-1.2, 1.2) * (_ROW / 2 - 4)
            draw.line(list(enumerate(heights.tolist(), _LABELS)), colour)
    return torch.from_numpy(to_array(image))
