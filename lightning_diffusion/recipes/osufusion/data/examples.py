"""Excerpts of maps and their songs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.stream import BatchPlan, Examples
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.osufusion.audio import BINS
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import CURSOR
from lightning_diffusion.recipes.osufusion.beatmaps.rating import context_of, from_context, stars_of
from lightning_diffusion.recipes.osufusion.data.dataset import MapEntry, read_features, read_map

Mode = Literal["subsequence", "random_length", "full"]

_MAX_SPEED, _MAX_SEMITONES, _MAX_LOG_GAIN = 1.12, 3, 0.5


@dataclass(frozen=True)
class Cropping:
    mode: Mode
    frames: int

    @property
    def usable(self) -> range:
        """The lengths of the maps that this mode takes."""
        if self.mode == "full":
            return range(1, 16 * self.frames + 1)
        return range(self.frames if self.mode == "subsequence" else self.frames // 2, 2**31)

    def length(self, total: int, draw: float) -> int:
        """Returns the crop's length for a map of `total` frames, given a uniform random `draw`."""
        if self.mode == "random_length":
            return self.usable.start + int(draw * (min(2 * self.frames, total) - self.usable.start + 1))
        return self.frames if self.mode == "subsequence" else total


# Unpacking a spectrogram costs more than a small model's step. With the hash in the key, an edit is never missed.
@lru_cache(maxsize=128)
def _features(path: Path, song: str) -> np.ndarray:
    return _unchanged(path, song, read_features(path))[0]


@lru_cache(maxsize=1024)
def arrays_of_map(entry: MapEntry) -> tuple[np.ndarray, np.ndarray]:
    signal, context = _unchanged(entry.path, entry.content, *read_map(entry.path)[:2])
    return signal, context


def _unchanged(path: Path, content: str, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    if digest(*arrays) != content:
        raise UserError(f"{path} has changed since it was checked.")
    return arrays


def features_of(entry: MapEntry) -> np.ndarray:
    return _features(entry.song_path, entry.song)


class MapExamples(Examples):
    """Crops of maps, in groups of equal length with keys such as `0/signal` and `0/audio`.

    Fixed-length crops form one group. In the other modes each example is a group of its own, so that there is no
    padding for attention, norms or the loss to see.
    """

    def __init__(
        self,
        entries: Sequence[MapEntry],
        cropping: Cropping,
        flip: bool = False,
        rerate: bool = False,
        augment: bool = False,
    ) -> None:
        self.entries, self.cropping, self.flip, self.rerate, self.augment = entries, cropping, flip, rerate, augment
        self.indices = range(len(entries))

    def name(self, index: int) -> str:
        return str(self.entries[index].path)

    def _lengths(self, indices: Sequence[int], random: ExampleRandom) -> list[int]:
        draws = random.uniform("length").tolist()
        return [self.cropping.length(self.entries[i].frames, draw) for i, draw in zip(indices, draws, strict=True)]

    def sizes(self, plan: BatchPlan) -> list[int]:
        return self._lengths(plan.indices, ExampleRandom(torch.tensor(plan.keys)))

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        signs = np.where(random.uniform("flip", 2, 1).numpy() < 0.5 * self.flip, -1, 1)
        examples = []
        draws = zip(
            random.uniform("start").tolist(), signs, (2 * random.uniform("augment", 3) - 1).tolist(), strict=True
        )
        for index, length, (draw, sign, (tempo, pitch, gain)) in zip(
            indices, self._lengths(indices, random), draws, strict=True
        ):
            entry, (signal, context) = self.entries[index], arrays_of_map(self.entries[index])
            is_stretched = self.augment and self.cropping.mode != "full"  # That would cut a part of the map off.
            speed = min(_MAX_SPEED**tempo, entry.frames / length) if is_stretched else 1.0
            frames = int(draw * (entry.frames - length * speed + 1)) + (np.arange(length) * speed).astype(int)
            frames = frames.clip(0, entry.frames - 1)
            signal, audio = signal[:, frames], features_of(entry)[:, frames]
            if self.augment:
                bins = (np.arange(BINS) + round(_MAX_SEMITONES * pitch)).clip(0, BINS - 1)
                audio = audio[bins] + np.float32(_MAX_LOG_GAIN * gain)
            if self.rerate:
                settings, _ = from_context(context)
                context = context_of(settings, stars_of(signal, settings))
            signal[CURSOR] *= sign
            examples.append((signal, audio, context))
        groups = [examples] if self.cropping.mode == "subsequence" else [[example] for example in examples]
        return {
            f"{number}/{name}": torch.from_numpy(np.stack(arrays))
            for number, group in enumerate(groups)
            for name, arrays in zip(("signal", "audio", "context"), zip(*group, strict=True), strict=True)
        }
